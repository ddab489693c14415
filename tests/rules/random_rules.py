"""Random rules as nested tuples, and a reference evaluator that shares no code with adjudge."""

from hypothesis import strategies as st

from adjudge import all_of, any_of, means, predicate

SENTENCES = ["s0", "s1", "s2", "s3", "s4"]

rule_trees = st.recursive(
    st.sampled_from(SENTENCES) | st.booleans(),
    lambda subtree_strategy: (
        st.tuples(st.just("not"), subtree_strategy)
        | st.builds(
            lambda kind, operands: (kind, *operands),
            st.sampled_from(["all", "any"]),
            st.lists(subtree_strategy, min_size=1, max_size=4),
        )
    ),
    max_leaves=14,
)
probability_maps = st.fixed_dictionaries(
    dict.fromkeys(SENTENCES, st.sampled_from([0.0, 0.1, 0.11, 0.5, 0.89, 0.9, 1.0]))
)


def build_rule(tree, calls, path=()):
    """Build the rule for `tree`. A boolean becomes a predicate that returns it and appends its path to `calls`."""
    if isinstance(tree, str):
        return means(tree)
    if isinstance(tree, bool):
        return predicate(lambda _: calls.append(path) or tree)
    operands = [build_rule(subtree, calls, (*path, index)) for index, subtree in enumerate(tree[1:])]
    return ~operands[0] if tree[0] == "not" else {"all": all_of, "any": any_of}[tree[0]](*operands)


def evaluate_kleene(tree, truth_values):
    """Return the truth of `tree` as 0, 0.5 or 1, so that "and" is the minimum and "or" the maximum."""
    if not isinstance(tree, tuple):
        return truth_values.get(tree, 0.5) if isinstance(tree, str) else int(tree)
    values = [evaluate_kleene(subtree, truth_values) for subtree in tree[1:]]
    return 1 - values[0] if tree[0] == "not" else {"all": min, "any": max}[tree[0]](values)


def get_expected_calls(tree, path=()):
    if not isinstance(tree, tuple):
        return [path] if isinstance(tree, bool) else []
    calls = []
    for index, subtree in enumerate(tree[1:]):
        calls += get_expected_calls(subtree, (*path, index))
        if evaluate_kleene(subtree, {}) == {"all": 0, "any": 1}.get(tree[0]):
            break
    return calls


def get_relevant_sentences(tree):
    if evaluate_kleene(tree, {}) != 0.5:
        return []
    if isinstance(tree, str):
        return [tree]
    return [sentence for subtree in tree[1:] for sentence in get_relevant_sentences(subtree)]
