"""Lines to hide in a text, and questions about them, in wordings that no lesson of `adapt` has."""

from lengthgen.probe.quizzes.quiz import USER_TASK, Question
from lengthgen.probe.quizzes.tasks import key_facts

LINES = 16
PROSE = (
    ("The lighthouse at Varn is painted {}.", "What colour is the lighthouse at Varn?", "purple orange yellow"),
    ("Mrs. Oakley works as a {}.", "What is Mrs. Oakley's job?", "dentist plumber baker"),
    ("The ferry to Holm leaves every {}.", "On which day does the ferry to Holm leave?", "Tuesday Thursday Saturday"),
    ("Tobias has a pet {}.", "What pet does Tobias have?", "lizard parrot goat"),
    ("The chess club was founded in {}.", "In which year was the chess club founded?", "1742 1693 1611"),
    ("The spare key is hidden under the {}.", "Where is the spare key hidden?", "piano wheelbarrow anvil"),
    ("Ingrid was born in the city of {}.", "Where was Ingrid born?", "Lisbon Nairobi Osaka"),
    ("The old bridge at Melk is made of {}.", "What is the old bridge at Melk made of?", "bamboo bronze glass"),
    ("Dr. Amara plays the {}.", "Which instrument does Dr. Amara play?", "harp trombone banjo"),
    ("The hotel on Quay Street has {} rooms.", "How many rooms has the hotel on Quay Street?", "347 283 619"),
    ("Felix is allergic to {}.", "What is Felix allergic to?", "celery mustard walnuts"),
    ("The captain's boat is named {}.", "What is the name of the captain's boat?", "Marigold Juniper Petrel"),
)


def _pairs(rng):
    """Nouns, each with a five-digit number."""
    return [line.removesuffix(".").split()[-2:] for line in key_facts(rng, LINES)[0]]


def keys(rng):
    """A probe's own task."""
    return key_facts(rng, LINES)


def sentences(rng):
    """Words stand between the key and its value."""
    pairs = _pairs(rng)
    lead = "The locker that belongs to the {} opens with the number"
    request = "Which number opens the locker of the {}?"
    lines = [f"{lead.format(noun)} {number}." for noun, number in pairs]
    return lines, [Question("keys", noun, request.format(noun), lead.format(noun), (code,), 6) for noun, code in pairs]


def json(rng):
    pairs = _pairs(rng)
    lead = '{{"name": "{}", "id":'
    lines = [f"{lead.format(noun)} {number}}}" for noun, number in pairs]
    request = "Give the JSON object whose name is {}."
    return lines, [Question("keys", noun, request.format(noun), lead.format(noun), (code,), 6) for noun, code in pairs]


def values(rng):
    """Each key has three values on lines that lie apart, and each that is given counts."""
    pairs = _pairs(rng)
    lines = []
    questions = []
    for start in range(0, LINES - 2, 3):
        noun = pairs[start][0]
        numbers = tuple(number for _, number in pairs[start : start + 3])
        lines += [f"Ticket for {noun} {number}." for number in numbers]
        request = f"What are all the tickets for {noun}?"
        questions.append(Question("values", noun, request, f"The three tickets for {noun} are", numbers, 24))
    return rng.permutation(lines).tolist(), questions


def questions(rng):
    """Facts in prose, asked as a user would, with no start of the answer given."""
    lines = []
    asked = []
    for number in rng.permutation(len(PROSE)):
        fact, question, choices = PROSE[number]
        answer = str(rng.choice(choices.split()))
        lines.append(fact.format(answer))
        asked.append(Question(USER_TASK, question, question, "", (answer,), 24))
    return lines, asked


CASES = {
    "keys": (keys, "speeches"),
    "sentences": (sentences, "speeches"),
    "json": (json, "speeches"),
    "values": (values, "speeches"),
    "code": (keys, "code"),
    "questions": (questions, "speeches"),
}
"""What is hidden, and in which text."""
