"""Complete simulated charts, stored next to the public data, each with its expected card."""

import json

import pytest
from click.testing import CliRunner

from immune_cds.cli.main import main
from tests.serving import NOW

BASELINE_FINDINGS = [
    "TSH 48",
    "creatinine 4.1",
    "troponin T 220",
    "mycophenolate",
    "hepatitis B",
    "Pregnancy",
]


@pytest.mark.parametrize(
    ("case_name", "indicator", "summary_fragment", "detail_fragments"),
    [
        ("cycle4-alt900", "warning", "ALT 900", ["bilirubin 4.2", "may not be immune"]),
        ("rechallenge-myocarditis", "critical", "myocarditis", ["never to restart", "troponin T 850"]),
        ("steroids-abnormal-baseline", "warning", "Pregnancy", BASELINE_FINDINGS),
        ("allergy", "warning", "severe reaction", ["pembrolizumab"]),
        ("egfr-osimertinib", "warning", "Osimertinib", ["pneumonitis"]),
        ("hashimoto", "info", "Autoimmune disease of one organ", ["Routine monitoring"]),
        ("cart-ice2-no-eeg", "critical", "ICE score 2", ["CRS grade 3"]),
        ("teclistamab-seizure", "critical", "seizure", ["teclistamab", "CRS grade 3"]),
        ("covid-2026-rituximab", "warning", "saturation 84%, respiratory rate 34", ["4C score: at least 6"]),
        ("tnbc-unstaged", "info", "survival not scored", ["nothing shows advanced disease"]),
        ("melanoma-nodes-unstaged", "info", "survival not scored", ["nothing shows advanced disease"]),
        ("rcc-tki-same-day", "info", "survival 87%", []),
        ("06-rcc-tki", "info", "survival 87%", []),
        ("11-msih-crc", "info", "colitis 5–18%", ["does not allow for MSI-high"]),
        ("16-ipinivo-mel", "info", "colitis 17–44%", ["25%, severe 14.4%"]),
        ("12-opdualag", "info", "colitis 4–14%", ["trials of nivolumab + relatlimab"]),
        ("alp-bone", "info", "survival", ["any cause: about 9%"]),
        ("pacific-z510", "info", "Chart partly read", ["Imputed: earlier chest radiotherapy"]),
    ],
)
def test_each_case_gives_the_expected_card(
    data_directory, case_name, indicator, summary_fragment, detail_fragments
):
    if not (path := data_directory.parent / "cases/clinical" / f"{case_name}.json").exists():
        pytest.skip("the cases do not lie beside the data")
    result = CliRunner().invoke(main, ["score", str(path), "--as-of", NOW.isoformat(), "--json"])
    [card] = json.loads(result.stdout)["cards"]
    assert card["indicator"] == indicator and summary_fragment in card["summary"]
    assert [fragment for fragment in detail_fragments if fragment not in card["detail"]] == []
    assert "surviv" not in card["detail"].partition("Published patterns")[2]
