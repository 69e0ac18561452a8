"""Text descriptions of criteria, with thresholds in the trial file's own units."""

from trial_matching.trial.criterion_parser import CRITERION_KEYS
from trial_matching.trial.document import YamlNode

_PHRASE_TEMPLATES = {
    **dict.fromkeys(["condition", "medication", "observation", "procedure", "risk", "tumour", "unit"], "{}"),
    "min": "at least {}",
    "max": "at most {}",
    "within_days": "within {} days",
    "manual": "judged by a person: {}",
    "variant": "a variant in {}",
    "allergy": "an allergy to {}",
    "daily_dose": "at a daily dose of {} mg",
    "result": "is {}",
    "vaccine": "{} vaccine",
}
# The phrase for each boolean key, used when its value is true.
_FLAG_PHRASES = {
    "another_cancer": "another cancer",
    "active": "(active)",
    "severe": "(severe)",
    "known": "(if on record)",
}
_GROUP_SEPARATORS = {"any_of": " or ", "all_of": " and "}


def describe_criterion(node: YamlNode, is_nested: bool = False) -> str:
    """Return the criterion in `node` as text. A nested group is put in parentheses."""
    if node.is_scalar:
        return node.parse_text().replace("_", " ")
    if node.is_list:
        return ", ".join(map(describe_criterion, node.parse_list()))
    fields = node.parse_mapping(CRITERION_KEYS)
    phrases = []
    for key in sorted(fields.keys() - {"name"}, key=CRITERION_KEYS.index):
        if key in _GROUP_SEPARATORS:
            group_text = _GROUP_SEPARATORS[key].join(
                describe_criterion(member, is_nested=True) for member in fields[key].parse_list()
            )
            return f"({group_text})" if is_nested else group_text
        if key in _FLAG_PHRASES:
            if fields[key].parse_boolean():
                phrases.append(_FLAG_PHRASES[key])
            continue
        template = _PHRASE_TEMPLATES.get(key, key.replace("_", " ") + " {}")
        phrases.append(template.format(describe_criterion(fields[key], is_nested=True)))
    return " ".join(phrases)
