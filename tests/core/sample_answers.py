"""Answers that have a supporting sentence, a guard and a stage name."""

from adjudge import Guard, NoulAnswer, SupportingSentence

QUANTITY_GUARD = Guard("quantity", "Use a predicate.")


def locate_sentence(text, sentence_text, *path):
    """Return the last occurrence of `sentence_text` in `text`, which is the string at `path` of a state."""
    start = text.rindex(sentence_text)
    return SupportingSentence(sentence_text, start, start + len(sentence_text), path)


def quote_last_sentence(text):
    """Answer yes with every optional field, quoting what follows the last ". " of `text`."""
    sentence = locate_sentence(text, text.rpartition(". ")[2])
    return NoulAnswer(0.95, supporting_sentence=sentence, guard=QUANTITY_GUARD, answered_by="large")
