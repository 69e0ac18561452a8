"""The model card of a toxicity model: every coefficient with its source, and every assumption."""

import math
from typing import Any

from scipy.special import expit

from model_artifacts.card import ShapCap, UncertaintyInterval
from training.evaluation.metrics import ReportTable
from training.export import describe
from training.ici.literature import GROUP_COLUMN, PRIOR_PATIENTS, REGIMEN_MIX, PublishedEffect, ToxicityModel
from training.publishing.card_templates import read_card_template


def build_toxicity_card(toxicity: ToxicityModel, check_table: ReportTable) -> dict[str, Any]:
    template = read_card_template("training.ici", toxicity.id)
    margin = toxicity.compute_margin_of_error()
    format_values = {
        "toxicity": toxicity,
        "events": sum(toxicity.events),
        "prior": PRIOR_PATIENTS,
        "factor": math.exp(margin),
        "found": " ".join(map(_format_check, check_table)),
        "not_scored": " ".join(f"Not scored: {criterion.reason}." for criterion in template["population"]),
    }
    modifiers = {modifier.column.label: modifier for modifier in toxicity.modifiers}
    effects: dict[str, PublishedEffect] = toxicity.regimens | modifiers
    prevalences = REGIMEN_MIX | {label: modifier.prevalence for label, modifier in modifiers.items()}
    cap = toxicity.build_shap_cap()
    auroc_checks = [check for check in check_table if check.get("auroc")]
    return template.render(**format_values) | {
        "features": describe(toxicity.columns),
        "interval": UncertaintyInterval(
            log_odds=round(margin, 2), meaning=template.format_phrase("range", **format_values)
        ),
        "cap": ShapCap(features=cap.features, log_odds=round(cap.log_odds, 4)),
        "chance_in_checks": all(check["auroc_low"] <= 0.5 for check in auroc_checks),
        "tables": {
            "Base rates (Lippenszky et al., Table 2)": _tabulate_base_rates(toxicity),
            "Modifiers": [
                {
                    "input": name,
                    "odds_ratio": effect.odds_ratio,
                    "basis": effect.basis,
                    "source": template.sources[effect.source].title,
                }
                for name, effect in effects.items()
            ],
            "Assumed prevalence of each modifier": [
                {"input": name, **dict(zip(GROUP_COLUMN.levels, group_prevalences, strict=True))}
                for name, group_prevalences in prevalences.items()
            ],
            "Checks, which are not a validation": check_table,
        },
    }


def _format_check(check: dict[str, Any]) -> str:
    clauses = []
    if "observed" in check:
        clauses.append("{observed:.1%} observed against {predicted:.1%} predicted".format(**check))
    if check.get("auroc"):
        clauses.append("AUROC {auroc:.2f} ({auroc_low:.2f}-{auroc_high:.2f})".format(**check))
    return f"{check['cohort']}: {', and '.join(clauses)}."


def _tabulate_base_rates(toxicity: ToxicityModel) -> ReportTable:
    rates = toxicity.compute_group_rates()
    intercepts = toxicity.compute_intercepts()
    groups = zip(GROUP_COLUMN.levels, toxicity.patients, toxicity.events, rates, intercepts, strict=True)
    return [
        {
            "tumour_group": "other (by subtraction)" if group == "other" else group,
            "n": patient_count,
            "events": event_count,
            "published_rate": round(event_count / patient_count, 3),
            "modelled_rate": round(rate, 3),
            "risk_with_no_modifier": round(expit(intercept), 3),
            "highest_risk": round(expit(intercept + math.log(toxicity.cap)), 3),
        }
        for group, patient_count, event_count, rate, intercept in groups
    ]
