"""The regimen's published rates of immune-mediated events, for a card and for the app."""

from collections.abc import Iterator, Sequence

from cds_service.evaluation import Evaluation
from fhir_mapping.episodes.ici_start import IciStart
from immune_cds_core.text import lowercase_initial
from model_artifacts.event_rates import AdverseEvent, EventRate, PublishedRates, find_published_rates

HEADING = "Immune-mediated events in trials"

_EVENT_LABELS: dict[AdverseEvent, str] = {
    "pneumonitis": "Lung: pneumonitis",
    "hepatitis": "Liver: hepatitis",
    "colitis": "Bowel: colitis",
    "hypothyroidism": "Thyroid: hypothyroidism",
    "hypophysitis": "Pituitary: hypophysitis",
    "myocarditis": "Heart: myocarditis",
}


def get_regimen_rates(evaluation: Evaluation[IciStart]) -> PublishedRates:
    """Return the published rates for the regimen of `evaluation`, including its partner drugs."""
    drugs = [*evaluation.case.drugs, *_list_partner_drugs(evaluation)]
    return find_published_rates(drugs, {**evaluation.episode.facts, **evaluation.features})


def format_event_rates(trial_rates: PublishedRates, event: AdverseEvent) -> str:
    """Return the text that follows an estimate on a card: "Immune-mediated 3.4%, severe 1.3%"."""
    rates = [row.rates[event] for row in trial_rates.regimens if event in row.rates]
    rates_by_setting = {
        row.setting: row.rates[event] for row in trial_rates.setting_regimens if event in row.rates
    }
    for setting, rate in rates_by_setting.items():
        if not rate.note:  # the same event in this patient's own setting, so the general rate would mislead
            return f"Immune-mediated {lowercase_initial(setting)} {_format_rates([rate])}."
    sentences = [f"Immune-mediated {_format_rates(rates)}."] if rates else []
    sentences += [f"{setting}: {_format_rates([rate])}." for setting, rate in rates_by_setting.items()]
    return " ".join(sentences)


def format_trials_footnote(trial_rates: PublishedRates, evaluation: Evaluation[IciStart]) -> str:
    """Return a footnote that names the regimen of the trials, which may differ from the order."""
    if not trial_rates.regimens:
        return ""
    regimen_text = trial_rates.regimens[0].name
    if len(trial_rates.regimens) > 1:  # they differ only in dose
        drugs = regimen_text.rsplit(maxsplit=2)[0]
        doses = "–".join(row.name.split()[-2] for row in reversed(trial_rates.regimens))
        regimen_text = f"{drugs} {doses} mg/kg" if trial_rates.is_substitute else f"{doses} mg/kg"
    prefix = "borrowed from " if trial_rates.is_substitute else ""
    suffix = " alone" if _list_partner_drugs(evaluation) else ""
    return f"Immune-mediated: {prefix}trials of {regimen_text}{suffix}."


def iter_table_rows(trial_rates: PublishedRates) -> Iterator[dict[str, str]]:
    for event, event_label in _EVENT_LABELS.items():
        setting_rows = [row for row in trial_rates.setting_regimens if event in row.rates]
        for row in (*trial_rates.regimens, *setting_rows):
            rate = row.rates.get(event, EventRate())
            yield {
                "event": event_label,
                "any_grade": _format_range([rate.any_grade], rate.under) or "not reported",
                "grade_3_or_worse": _format_range([rate.severe]) or "not reported",
                "regimen": row.name,
                "note": rate.note or "",
            }


def format_sources_note(trial_rates: PublishedRates, evaluation: Evaluation[IciStart]) -> str:
    rows = (*trial_rates.regimens, *trial_rates.setting_regimens)
    borrowed_note = ""
    if trial_rates.is_substitute:
        borrowed_note = f"We have no rates for {evaluation.subject}, so these are a similar regimen's. "
    partners_note = ""
    partner_drugs = _list_partner_drugs(evaluation)
    if partner_drugs and not trial_rates.setting_regimens:
        partners_note = f"They do not allow for {' + '.join(partner_drugs)}. "
    citations = "; ".join(f"{row.name}, {row.patients:,} patients ({row.source})" for row in rows)
    return (
        f"{borrowed_note}{partners_note}"
        "They cover time on treatment, and are not estimates for this patient. "
        f"Sources: {citations}. Check the current label before you use them for consent."
    )


def _list_partner_drugs(evaluation: Evaluation[IciStart]) -> list[str]:
    value = evaluation.episode.facts["partner_drugs"].known
    return str(value.value).split(" + ") if value else []


def _format_rates(rates: Sequence[EventRate]) -> str:
    """Return the any-grade and severe ranges of `rates`, with their notes.

    A grade that any row lacks is omitted, because the other rows may give only the lower end.
    """
    any_grade = _format_range([rate.any_grade for rate in rates], any(rate.under for rate in rates))
    severe = _format_range([rate.severe for rate in rates])
    notes = dict.fromkeys(rate.note for rate in rates if rate.note)
    rates_text = ", ".join(filter(None, [any_grade, severe and f"severe {severe}"]))
    return f"{rates_text} ({'; '.join(notes)})" if notes else rates_text


def _format_range(percents: Sequence[float | None], is_upper_bound: bool = False) -> str:
    known_percents = sorted({percent for percent in percents if percent is not None})
    if None in percents:
        return ""
    comparator = "<" if is_upper_bound else ""
    return f"{comparator}{'–'.join(f'{percent:g}' for percent in known_percents)}%"
