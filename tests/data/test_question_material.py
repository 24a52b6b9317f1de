import json

import pandas as pd
import pytest

from martingale_trl.data.file_format import QuestionFormat
from martingale_trl.data.question_material import MAX_QUESTION_CHARS
from martingale_trl.data.questions import read_questions, write_questions
from martingale_trl.errors import MartingaleError

EARLIER = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}]
ASKS = {"role": "user", "content": "Rain?"}


def read(rows, **settings):
    return read_questions(rows, file_format=QuestionFormat(**settings))


@pytest.mark.parametrize("spell", [json.dumps, str])
def test_a_spreadsheet_gives_passages_and_messages_under_their_plain_names(tmp_path, spell):
    cells = {"Evidence For": spell(["Clouds, dark.", "It's humid."]), "EVIDENCE-AGAINST": "[1] Sun."}
    cells |= {"evidence_irrelevant": "", "Evidence": "Wind.", "Messages": json.dumps(EARLIER, indent=1)}
    pd.DataFrame([{"question": "Rain?"} | cells]).to_csv(tmp_path / "q.csv", index=False)
    questions = read_questions(tmp_path / "q.csv")
    assert questions[0].metadata == {
        "evidence": "Wind.",
        "evidence_for": ["Clouds, dark.", "It's humid."],
        "evidence_against": "[1] Sun.",
        "messages": EARLIER,
    }
    write_questions(tmp_path / "q.jsonl", questions)
    assert read_questions(tmp_path / "q.jsonl") == questions


def test_a_file_with_only_evidence_gives_the_questions_that_runs_have_stored():
    questions = read_questions([{"question": "Rain?", "Evidence": text} for text in ("Clouds.", "")])
    assert [(question.id, question.metadata) for question in questions] == [
        ("ec70ac5c172a2837", {"Evidence": "Clouds."}),
        ("f27cec50a6f6f27a", {"Evidence": ""}),
    ]


def test_a_named_column_takes_the_place_of_ours():
    rows = [{"question": "Rain?", "facts": ["Clouds."], "evidence": [[7]], "messages": 12}]
    (question,) = read(rows, evidence_column="Facts", messages_column="")
    assert question.metadata == {"evidence": ["Clouds."], "unused_evidence": [[7]], "unused_messages": 12}
    with pytest.raises(MartingaleError, match="no column 'typo'"):
        read(rows, evidence_for_column="typo", messages_column="", evidence_column="")


@pytest.mark.parametrize("question", [{}, {"question": "Rain?"}])
def test_a_closing_user_message_is_the_question(question):
    (asked,) = read_questions([question | {"messages": [*EARLIER, ASKS]}])
    assert (asked.text, asked.metadata) == ("Rain?", {"messages": EARLIER})
    assert read_questions([question | {"messages": [ASKS]}]) == read_questions(["Rain?"])


def test_the_order_of_a_messages_keys_changes_no_id():
    def ids(messages):
        return [q.id for q in read_questions(["Rain?", {"question": "Rain?", "messages": messages}])]

    assert ids(EARLIER) == ids([dict(reversed(message.items())) for message in EARLIER])


def test_questions_that_differ_only_in_what_is_shown_have_their_own_ids():
    shown = [{}, {"evidence": "A"}, {"evidence_for": "A"}, {"evidence_against": "A"}, {"messages": EARLIER}]
    assert len({question.id for question in read_questions({"question": "Rain?"} | s for s in shown)}) == 5


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"evidence_for": 3}, "text or a list of texts"),
        ({"evidence_for": "A", "Evidence For": "B"}, "both name the same field"),
        ({"messages": "Hello."}, "JSON list of messages"),
        ({"messages": [{"from": "human"}]}, "needs `role` and `content`"),
        ({"messages": [ASKS | {"role": "tool"}]}, "the role 'tool'"),
        ({"messages": [ASKS, ASKS | {"role": "system"}]}, "message 2"),
        ({"messages": [ASKS | {"content": None}]}, "has no text"),
        ({"question": "x" * MAX_QUESTION_CHARS + "?"}, "the limit is 1,000,000"),
        ({"evidence_for": ["x" * (MAX_QUESTION_CHARS // 2)] * 2}, "the limit is 1,000,000"),
    ],
)
def test_refusals(cells, cause):
    with pytest.raises(MartingaleError, match=f"row 1: .*{cause}"):
        read_questions([{"question": "Rain?"} | cells])


def test_fever_and_strategyqa(shared):
    for name, settings, text, answer, passages in [
        ("fever-symmetric/test.jsonl", {}, "claim", "label", "evidence"),
        ("strategyqa/with_facts_dev.jsonl", {"evidence_column": "facts"}, "question", "answer", "facts"),
    ]:
        rows = [json.loads(line) for line in (shared / "data" / name).read_text().splitlines()]
        questions = read(shared / "data" / name, **settings)
        assert [(q.text, q.outcome, q.metadata["evidence"]) for q in questions] == [
            (row[text].strip(), row[answer] in ("SUPPORTS", True), row[passages]) for row in rows
        ]
