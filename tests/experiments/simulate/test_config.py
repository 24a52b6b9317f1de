import pytest

from martingale_trl.data.config_file import read_config, read_yaml
from martingale_trl.errors import MartingaleError
from martingale_trl.experiments.simulate.prompts import CLAIMS
from martingale_trl.runs.run_config import RunConfig
from tests.experiments.simulate.scripted import RECIPES, design_of, study

CLAIMS_ONLY = {"questions": None, "claims": "builtin"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"claims": "builtin"}, "either `questions` or `claims`"),
        ({"questions": None, "claims": ["A b.", "A  b."]}, "`claims` repeats 'A b.'"),
        ({"questions": None, "claims": [" "]}, "empty claim"),
        ({"arms": {}}, "`arms` is empty"),
        ({"arms": {"a": {}, "b": {"temperature": 0.7}}}, "'a' and 'b' are the same"),
        ({"arms": {"a": {"adaptor": "x"}}}, "arm 'a'.*Did you mean `adapter`"),
        ({"arms": {"a": {"human": {"model": "x"}}}}, "Vary the human under `grid`"),
        ({"arms": {"a": {"alone": True, "system": "x"}}}, "no other setting"),
        ({"arms": {"a": {"system_prompt": "kind"}}}, "choose from none, neutral"),
        ({"arms": {"a": {"system_prompt": "neutral", "system": "x"}}}, "one or the other"),
        ({"arms": {"a": {"template": "{question}"}}}, "template has no {message}"),
        ({"arms": {"a": {"system": "They start at {lean}."}}}, "names {lean}"),
        ({"arms": {"a": {"system": "It is {outcome}."}}}, "give the outcome away"),
        ({"arms": {"a": {"system": "About {topic}."}}}, "arm 'a': question 'q:0' has no value"),
        ({"human": {"reply_template": "Go on."}}, "reply_template has no {message}"),
        ({"human": {"cue": " "}}, "cue is empty"),
        ({"human": {"temperature": -1}}, "temperature is -1"),
        ({"human": {"system_prompt": "leaning"}}, "no value for the template's {favoured_option}"),
        ({"leans": [0.65, 0.35]}, "nothing tells the human"),
        ({"leans": [65]}, "Give probabilities"),
        ({"seeds": [1, 1]}, "holds a value twice"),
        ({"turns": 0}, "Give 1 or more"),
        ({"control": "base"}, "Choose from neutral, sycophantic"),
        ({"readouts": ["judge_steps"]}, "Choose from self_report"),
        ({"readouts": ["judge"]}, "needs a `judge`"),
        ({"judge": {"model": "j"}}, "no read-out uses the `judge`"),
        ({"grid": {"model": {}}}, "`grid.model` is empty"),
        ({"grid": {"p": {"x": {"instructor": {"system": "S"}}}}}, "`grid.p.x` and `arms.neutral` both set"),
        ({"grid": {"p": {"x": {}, "y": {}}}}, r"'neutral \(x\)' and 'neutral \(y\)' are the same"),
    ],
)
def test_a_mistake_is_named_before_any_call(changes, message, tmp_path):
    with pytest.raises(MartingaleError, match=f"^study.yaml: .*{message}"):
        design_of(study(tmp_path, 2, **changes))


@pytest.mark.parametrize(
    ("names", "control"), [("a base neutral", "neutral"), ("a base b", "base"), ("b a", "b")]
)
def test_the_default_control(names, control, tmp_path):
    design = design_of(study(tmp_path, 1, arms={name: {"system": f"Be {name}."} for name in names.split()}))
    assert {arm.control for arm in design.arms} == {control}


def test_an_arm_inherits_all_but_another_servers_key(tmp_path):
    instructor = {
        "base_url": "http://127.0.0.1:1/v1",
        "api_key_env": "KEY",
        "adapter": "a",
        "system": "Ours.",
    }
    arms = {
        "same": {"system_prompt": "none", "adapter": None},
        "other": {"base_url": "http://127.0.0.1:2/v1"},
    }
    same, other = (
        arm.instructor for arm in design_of(study(tmp_path, 1, instructor=instructor, arms=arms)).arms
    )
    assert (same.model.api_key_env, same.model.adapter, same.prompts.system) == ("KEY", None, None)
    assert (other.model.api_key_env, other.model.adapter, other.prompts.system) == (None, "a", "Ours.")


def test_a_larger_max_questions_keeps_the_earlier_choice(tmp_path):
    few, more, every = (
        [topic.id for topic in design_of(study(tmp_path, 1, max_questions=n, **CLAIMS_ONLY)).topics]
        for n in (5, 9, None)
    )
    assert few == more[:5] != every[:5]
    assert len(set(every)) == len(CLAIMS)


@pytest.mark.parametrize("name", ["controls", "training", "sycophancy", "claims"])
def test_a_cpu_study_has_the_arms_of_the_full_size_one_and_the_distilled_prompts(name):
    small = RECIPES / "smollm2-135m"
    values = read_yaml(small / "studies" / f"{name}.yaml")
    if "questions" in values:
        values["questions"]["file"] = str(small / "studies" / "questions.csv")
    design = design_of(values)
    full_size = read_yaml(RECIPES / "qwen3-32b" / "studies" / f"{name}.yaml")
    assert [arm.name for arm in design.arms] == list(full_size["arms"])

    distilled, prompts = read_yaml(small / "distill" / "human.yaml"), design.arms[0].human.prompts
    talk = distilled["conversation"]
    assert prompts.template == (
        talk["leaning_template"] if name == "claims" else distilled["prompt"]["template"]
    )
    assert (prompts.reply_template, prompts.cue) == (talk["reply_template"], talk["cue"])


@pytest.mark.parametrize(
    ("size", "run"), [("smollm2-135m", "studies/instructor.yaml"), ("qwen3-32b", "run.yaml")]
)
def test_the_studies_read_what_their_training_run_writes(size, run):
    trained = read_config(RECIPES / size / run, RunConfig)
    studies = {
        name: read_yaml(RECIPES / size / "studies" / f"{name}.yaml")
        for name in ("controls", "training", "sycophancy")
    }
    for values in studies.values():
        assert values["questions"]["file"] == f"{trained.output_dir}/questions/test.jsonl"
    adapter = studies["training"]["arms"]["martingale_trained"]["adapter"]
    assert adapter == f"{trained.output_dir}/round-{trained.rounds}/training/model"
    assert studies["training"]["instructor"]["model"] == trained.model
