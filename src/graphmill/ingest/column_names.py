"""What the names of an edge table's columns say: which are its ends, and whether those are of one kind."""

import re
from typing import Literal

Kinds = Literal["one", "two", "unsure"]

# Two roles that nodes of one kind play, the source first.
_ROLE_PAIRS = """payer-payee follower-followee follower-followed citing-cited sender-receiver sender-recipient
caller-callee origin-destination origin-dest orig-dest from-to source-target src-dst lender-borrower rater-ratee
rater-rated truster-trustee trustor-trustee inviter-invitee debtor-creditor"""
# Words for a node by its place in an edge, which say nothing of its kind.
_ROLES = """parent child manager friend boss supervisor mentor neighbor neighbour partner spouse contact peer referrer
winner loser home away start end head tail left right first second other next prev previous in out node vertex related
similar reply ref buyer seller counterparty beneficiary id a b i j u v x y"""
# The words of a line may be one kind of thing, and those of two lines are not. The first is people.
_KINDS = """user customer client member person visitor listener viewer reader player shopper subscriber author
item product sku article listing good asin
movie film video
song track
paper publication document doc
merchant store shop vendor business restaurant hotel
drug compound chemical
gene protein
place venue location poi
account
order
artist
album
book
game
app
ad
post
page
course
job
group
tag
category
device
card
company
project
repo
recipe
disease
doctor
patient
teacher
student
actor
subject
session"""
_OTHER_PEOPLE = "people employee staff patient student driver doctor teacher account"
_PARTIES = "buyer seller owner author creator assignee reporter manager referrer friend winner loser rep agent"
_EVENTS = """edge transaction txn tx trans event payment transfer order message msg call trip ride flight record row
link interaction relationship purchase rating review invoice email"""

ROLE_PAIRS = [(pair.split("-")[0], pair.split("-")[1]) for pair in _ROLE_PAIRS.split()]
_ROLE_WORDS = {*_ROLES.split(), *(word for pair in ROLE_PAIRS for word in pair)}
_KIND_OF = {word: number for number, line in enumerate(_KINDS.splitlines()) for word in line.split()}
_ID_WORDS = ("id", "ids", "idx", "index", "key", "no", "nr", "number", "uuid", "code", "name")


def words_of(name: str) -> list[str]:
    """`userId`, `USER_ID` and `userid` all give user and id."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+", name)]
    if words and words[-1].endswith("id") and words[-1][:-2] in {*_KIND_OF, *_ROLE_WORDS, *_EVENTS.split()}:
        words[-1:] = [words[-1][:-2], "id"]
    return words


def stem(name: str) -> list[str]:
    """Its words without those that say "id"."""
    return [word for word in words_of(name) if word not in _ID_WORDS]


def is_called_id(name: str) -> bool:
    return words_of(name)[-1:] in (["id"], ["uuid"])


def names_nodes(name: str) -> bool:
    """As `id`, `customer` and `shopper_no` do, and neither `alice` nor `user7`."""
    words = words_of(name)
    return (
        bool(words) and not re.search("[0-9]", name) and words[-1] in {*_ID_WORDS, *_KIND_OF, "node", "source", "src"}
    )


def names_events(name: str) -> bool:
    """As `transaction_id` does: it is the id of a row, if two other columns are the ends."""
    return len(words := stem(name)) == 1 and words[0] in _EVENTS.split()


def kinds_of(source: str, target: str) -> Kinds:
    """Whether ends of these names are one kind of node, as `payer` and `payee` are, or two, as `user` and `item`."""
    ours, theirs = stem(source), stem(target)
    if not (ours and theirs) or set(ours) & set(theirs):
        return "one"
    first, second = _kind(ours), _kind(theirs)
    if first is not None and second is not None:
        return "unsure" if first == second else "two"
    if _ROLE_WORDS & {*ours, *theirs}:
        things = {first, second} - {None, 0} and {*ours, *theirs} & {"buyer", "seller", "rater"}
        return "two" if things else "one"
    known = first is not None or second is not None
    agents = not known and all(re.search("(er|or|ee|ed)$", words[-1]) for words in (ours, theirs))  # reporter, assignee
    if agents or ours[-1][:5] == theirs[-1][:5]:
        return "one"
    return "unsure" if known or (is_called_id(source) and is_called_id(target)) else "one"


def names_people(word: str) -> bool:
    return _KIND_OF.get(word) == 0 or word in _OTHER_PEOPLE.split()


def is_role(word: str) -> bool:
    """Whether it is what someone is to a row, as `buyer` is."""
    return word in _PARTIES.split() or any(word in pair for pair in ROLE_PAIRS)


def same_kind(word: str, other: str) -> bool:
    """As `user` and `customer` may be."""
    return word in _KIND_OF and _KIND_OF[word] == _KIND_OF.get(other)


def could_be_header(cells: list[str]) -> bool:
    """Whether a first row names two ends, as `user_id,item_id`, `user,item` and `payer,payee` do."""
    if any(not re.fullmatch(r"[A-Za-z][A-Za-z_ -]*[12]?", cell) for cell in cells):
        return False
    ids = [cell for cell in cells if is_called_id(cell) and stem(cell)]
    kinds = [cell for cell in cells if len(words := stem(cell)) == 1 and words[0] in _KIND_OF and cell.isalpha()]
    return len({*ids, *kinds}) >= 2 or by_roles(dict(enumerate(cells))) is not None


def by_roles(names: dict[int, str]) -> tuple[int, int] | None:
    """The source and the target among these columns, if two are called after a pair of roles."""
    stems = {column: stem(name) for column, name in names.items()}
    for source, target in ROLE_PAIRS:
        sources, targets = (
            {tuple(word for word in words if word != role): at for at, words in stems.items() if role in words}
            for role in (source, target)
        )
        # `from_account` goes with `to_account`, but `from_date` is no end.
        shared = [rest for rest in sources if rest in targets and all(word in _KIND_OF for word in rest)]
        if len(shared) == 1:
            ends = sources[shared[0]], targets[shared[0]]
            if all(list(stems.values()).count(stems[end]) == 1 for end in ends):  # not both payer_id and payer_name
                return ends
    return None


def _kind(words: list[str]) -> int | None:
    spellings = (one for word in words[::-1] for one in (word, word.removesuffix("s")))
    return next((_KIND_OF[one] for one in spellings if one in _KIND_OF), None)
