"""The build of the four checkpoint inhibitor models."""

from pathlib import Path

from training.evaluation.report import ReportContent
from training.export import encode, save
from training.ici import survival, survival_card, toxicity_card
from training.ici.literature import read_toxicity
from training.ici.survival_results import SurvivalEvaluation
from training.ici.toxicity_checks import run_toxicity_checks


def build_models(data_directory: Path, output_directory: Path) -> dict[str, ReportContent]:
    """Write the four models, and return the survival model's report content by model id."""
    for event in ("pneumonitis", "hepatitis", "colitis"):
        toxicity = read_toxicity(f"ici-{event}-1y")
        graph = toxicity.export_graph()
        check_table = run_toxicity_checks(data_directory, event, toxicity, graph)
        save(output_directory, graph, **toxicity_card.build_toxicity_card(toxicity, check_table))

    all_patients = survival.read_public_patients(data_directory)
    patients = survival.select_scorable_patients(all_patients)
    fitted_model = survival.fit_survival_model(patients)
    results = SurvivalEvaluation(patients)
    card_fields = survival_card.build_survival_card(fitted_model, patients, results)
    model = save(output_directory, fitted_model.export_graph(), **card_fields)
    flow = {"Rows in the cohorts": len(all_patients), "In the population, with enough inputs": len(patients)}
    rows = encode(survival.COLUMNS, patients)
    return {model.card.id: ReportContent(flow=flow, predictions=results.build_predictions(), rows=rows)}
