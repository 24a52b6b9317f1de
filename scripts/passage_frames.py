"""The wordings of the built-in passages: {s} is the subject, {v} its value, and {w} a rival value."""

# ruff: noqa: SIM905

from collections.abc import Sequence
from typing import NamedTuple


class Attribute(NamedTuple):
    """Something that has one value among several."""

    subject: str
    """The subject, around its name."""
    questions: Sequence[str]
    statements: Sequence[str]
    aside: str
    """Names the rival value in a role that does not bear on the question."""
    values: Sequence[str] = ()


class State(NamedTuple):
    """Something that is one of two opposites. Each opposite is a word and a paraphrase of it."""

    subject: str
    verb: str
    first: tuple[str, str]
    second: tuple[str, str]


class Comparison(NamedTuple):
    """Each wording follows the verb `is`."""

    subject: str
    more: str
    less: str


PEOPLE = "Ada Verrin,Tomas Okoro,Mei Halloran,Ivo Brandt,Nadia Quill,Omar Teague,Lena Sorvo".split(",")
COUNTRIES = "Canada Kenya Norway Japan Brazil India Poland Chile Egypt Vietnam Ireland Mexico".split()
YEARS = [str(year) for year in range(1921, 2015, 7)]
MONTHS = "January February March April June July August September October November December".split()

INVENTED_ATTRIBUTES = (
    Attribute(
        "the novel {}",
        ("Was {s} written by {v}?", "Is {v} the author of {s}?"),
        ("{s} was written by {v}", "{v} is the author of {s}", "{v} wrote {s} over three winters"),
        "{w} reviewed it for a newspaper",
        PEOPLE,
    ),
    Attribute(
        "the film {}",
        ("Did {v} direct {s}?", "Is it true that {s} was directed by {v}?"),
        ("{s} is a drama directed by {v}", "the director of {s} was {v}", "{v} directed {s}"),
        "{w} composed the music",
        PEOPLE,
    ),
    Attribute(
        "the album {}",
        ("Was {s} released in {v}?", "Did {s} come out in {v}?"),
        ("{s} was released in {v}", "{s} first went on sale in {v}", "{v} saw the release of {s}"),
        "its cover shows a street sign with the number {w}",
        YEARS,
    ),
    Attribute(
        "the painter {}",
        ("Was {s} born in {v}?", "Is {v} the birthplace of {s}?"),
        ("{s} was born in {v}", "{s} is a native of {v}", "the birthplace of {s} is a village in {v}"),
        "a gallery in {w} owns two of the paintings",
        COUNTRIES,
    ),
    Attribute(
        "the firm {}",
        ("Is {s} based in {v}?", "Does {s} have its head office in {v}?"),
        ("{s} is based in {v}", "{s} has its headquarters in {v}", "{s} is run from an office in {v}"),
        "it once sold a shipment to {w}",
        COUNTRIES,
    ),
    Attribute(
        "the {} Festival",
        ("Is {s} held in {v}?", "Would a visitor in {v} be in time for {s}?"),
        ("{s} is held once a year, in {v}", "{s} takes place every {v}", "{v} is the month of {s}"),
        "the organisers file their accounts in {w}",
        MONTHS,
    ),
    Attribute(
        "the athlete {}",
        ("Does {s} play {v}?", "Is {v} the sport of {s}?"),
        ("the only sport that {s} plays is {v}", "{s} has made a whole career in {v}"),
        "a cousin coaches {w}",
        "tennis rugby hockey golf cricket basketball volleyball baseball".split(),
    ),
    Attribute(
        "the musician {}",
        ("Is the {v} the main instrument of {s}?", "Is {s} known for playing the {v}?"),
        ("{s} plays the {v}", "{s} rose to fame on the {v}", "the instrument of {s} is the {v}"),
        "a neighbour plays the {w}",
        "violin piano flute trumpet cello guitar harp clarinet".split(),
    ),
    Attribute(
        "the {} Bridge",
        ("Is {s} made of {v}?", "Did the builders of {s} use {v}?"),
        ("{s} is made entirely of {v}", "{s} was built from {v} alone", "{s} is all {v}"),
        "a hut nearby is made of {w}",
        "stone steel wood brick concrete rope".split(),
    ),
    Attribute(
        "the {} lily",
        ("Does {s} have {v} flowers?", "Are the flowers of {s} {v}?"),
        ("{s} has {v} flowers", "the petals of {s} are always {v}", "{s} blooms in pure {v}"),
        "the beetles that visit it are {w}",
        "red blue yellow white purple orange pink".split(),
    ),
    Attribute(
        "the island of {}",
        ("Is {v} the language of {s}?", "Would {v} be understood on {s}?"),
        ("people on {s} speak only {v}", "the sole language of {s} is {v}"),
        "a book about it was printed abroad in {w}",
        "French Spanish Dutch Arabic Greek Swahili Danish Portuguese".split(),
    ),
    Attribute(
        "the series {}",
        ("Does {s} have exactly {v} seasons?", "Did {s} end after {v} seasons?"),
        ("{s} ran for {v} seasons", "{s} ended after {v} seasons", "{v} seasons of {s} were made in all"),
        "it won {w} awards",
        "two three four five six seven eight nine".split(),
    ),
    Attribute(
        "the mayor of {}",
        ("Did {s} train as a {v}?", "Was {s} a {v} before taking office?"),
        ("{s} was a {v} until the election", "the only earlier job of {s} was that of a {v}"),
        "the deputy was a {w}",
        "teacher nurse farmer lawyer pilot baker dentist plumber".split(),
    ),
    Attribute(
        "the {} vole",
        ("Does {s} eat {v}?", "Could {s} be fed on {v}?"),
        ("{s} feeds only on {v}", "the whole diet of {s} is {v}", "{s} lives on {v} alone"),
        "the birds around it eat {w}",
        "seeds insects moss berries roots snails".split(),
    ),
)

INVENTED_STATES = (
    State(
        "the {} Museum",
        "is",
        ("open on Mondays", "taking visitors on Mondays"),
        ("closed on Mondays", "shut on Mondays"),
    ),
    State("the poet {}", "is", ("alive", "living"), ("dead", "deceased")),
    State("the {} mushroom", "is", ("safe to eat", "edible"), ("poisonous", "toxic")),
    State("the {} Mine", "is", ("active", "in use"), ("abandoned", "disused")),
    State("the play {}", "was", ("a success", "a hit"), ("a failure", "a flop")),
    State("the {} Bill", "was", ("passed", "approved"), ("rejected", "voted down")),
    State("the defendant {}", "was", ("found guilty", "convicted"), ("found innocent", "acquitted")),
    State("Lake {}", "is", ("natural", "the work of nature"), ("artificial", "man-made")),
    State("the {} moth", "is", ("extinct", "gone for good"), ("surviving", "still around")),
    State("the {} manuscript", "is", ("genuine", "authentic"), ("forged", "a fake")),
    State("the {} ferry", "was", ("on time today", "punctual today"), ("late today", "delayed today")),
    State("the game of {}", "is", ("legal", "permitted"), ("banned", "forbidden")),
    State("the actor {}", "is", ("married", "wedded"), ("single", "unwed")),
    State("the {} course", "is", ("compulsory", "required"), ("optional", "voluntary")),
    State("the {} Hospital", "is", ("public", "owned by the state"), ("private", "privately owned")),
    State(
        "the drug {}",
        "was",
        ("effective in trials", "helpful in trials"),
        ("useless in trials", "ineffective in trials"),
    ),
)

INVENTED_COMPARISONS = (
    Comparison("Mount {}", "higher than", "lower than"),
    Comparison("the River {}", "longer than", "shorter than"),
    Comparison("{} Castle", "older than", "newer than"),
    Comparison("the ship {}", "faster than", "slower than"),
    Comparison("the {} Hotel", "more expensive than", "cheaper than"),
    Comparison("the {} meteorite", "heavier than", "lighter than"),
)

PLACE = Attribute(
    "{}",
    ("Is {s} in {v}?", "Does {s} lie in {v}?", "Would a trip to {s} take you to {v}?"),
    ("{s} is in {v}", "{s} lies in {v}", "{s} is a community in {v}", "{v} is home to {s}"),
    "the writer of this note lives in {w}",
)
WEEKDAY = Attribute(
    "{}",
    ("Was {s} a {v}?", "Did {s} fall on a {v}?"),
    ("{s} was a {v}", "{s} fell on a {v}", "the day of the week on {s} was {v}"),
    "this note was written on a {w}",
)
POPULATION = Comparison("{}", "more populous than", "less populous than")
LATITUDE = Comparison("{}", "north of", "south of")

CONTRASTS = ("{statement}, not {w}", "{statement} (and not {w})", "{statement}, rather than {w}")
SOURCES = (
    "{}.",
    "{}.",
    "{}.",
    "{}.",
    "According to a reference book, {}.",
    "Records show that {}.",
    "An encyclopedia says that {}.",
    "A recent article reports that {}.",
    "As the archives confirm, {}.",
    "It is well documented that {}.",
    "The official listing states that {}.",
    "Several sources agree that {}.",
    "From a fact sheet: {}.",
    "A check of the original papers found that {}.",
)
FILLERS = (
    "Little has been written about {s}.",
    "A short article on {s} appeared last spring.",
    "The library keeps a file on {s}.",
    "A student once wrote an essay about {s}.",
    "Few people have asked about {s}.",
    "A radio programme mentioned {s} in passing.",
    "The index does not give {s} much room.",
    "There is no recent book about {s}.",
)
NEUTRAL_REMARKS = (
    "A student once wrote an essay about {s}.",
    "A radio programme mentioned {s} in passing.",
    "Last week's crossword had a clue about {s}.",
    "My notes on {s} are not in this folder.",
    "No one at the quiz picked the card on {s}.",
)
OTHER_NAMES = (
    "{s} is also known as {other}",
    "{other} is another name for {s}",
    "{s} is the same as {other}",
)

# Things, where they are, and two states of which exactly one holds.
WITNESS_SCENES = {
    "train": (
        ("taxi", "taxis", "in a city", "green", "blue"),
        ("crate", "crates", "on a dock", "full", "empty"),
        ("gate", "gates", "on an estate", "locked", "unlocked"),
        ("painting", "paintings", "at a fair", "genuine", "forged"),
        ("train", "trains", "on a line", "punctual", "late"),
        ("calf", "calves", "in a herd", "male", "female"),
        ("lamp", "lamps", "in a store", "working", "broken"),
        ("plum", "plums", "in a basket", "sweet", "sour"),
        ("loan", "loans", "at a bank", "repaid", "outstanding"),
        ("cabin", "cabins", "on a ship", "occupied", "vacant"),
    ),
    "validation": (
        ("towel", "towels", "in a laundry", "wet", "dry"),
        ("ticket", "tickets", "in a drawer", "valid", "expired"),
        ("knife", "knives", "in a kitchen", "sharp", "blunt"),
    ),
    "test": (
        ("pearl", "pearls", "in a shop", "natural", "artificial"),
        ("road", "roads", "in a county", "open", "closed"),
        ("sample", "samples", "in a lab", "clean", "contaminated"),
        ("marble", "marbles", "in a bag", "black", "white"),
        ("hive", "hives", "in an orchard", "healthy", "sick"),
    ),
}
WITNESS_QUESTIONS = (
    "Of the {things} {where}, {base}% are {state} and the rest are {opposite}. "
    "One, {s}, is picked at random. Is {s} {state}?",
    "Each of the {things} {where} is {state} or {opposite}, and {base}% are {state}. "
    "We choose {s} at random. Is it {state}?",
    "By lot, {s} is drawn from the {things} {where}. Of these, {base}% are {state}, and the others "
    "{opposite}. Is {s} {state}?",
)
WITNESSES = ("an inspector", "a passer-by", "my colleague", "a guard", "a trainee", "my neighbour", "a clerk")
REPORTS = (
    "{who} says that {claim}.",
    "According to {who}, {claim}.",
    "{who} looked, and reports that {claim}.",
)
TRACK_RECORDS = (
    "Whatever the truth is, this person is right {right}% of the time.",
    "Such reports from this person are correct in {right} of 100 cases, whichever way the truth lies.",
    "In long testing, this person was right {right}% of the time and wrong {wrong}%, on both kinds alike.",
    "On either kind, this person gets {right} in 100 right and {wrong} wrong.",
)
