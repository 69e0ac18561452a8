import pytest

from fhir_mapping.features import feature_set
from fhir_mapping.terminology.concepts import DRUGS
from immune_cds_core.values import Known
from model_artifacts.event_rates import find_published_rates, load_regimen_rates
from training.ici.literature import REGIMEN_COLUMN

IPI_NIVO = ["ipilimumab", "nivolumab"]


def get_rates(drugs, regimen, **values):
    return find_published_rates(
        drugs, {name: Known(value) for name, value in (values | {"dosed_regimen": regimen}).items()}
    )


@pytest.mark.parametrize(
    ("drugs", "regimen", "colitis", "is_borrowed"),
    [
        (["nivolumab"], "PD-(L)1", [58 / 1994], False),
        (["carboplatin", "pembrolizumab"], "PD-(L)1", [48 / 2799], False),
        (["nivolumab", "relatlimab"], "PD-1 + LAG-3", [24 / 355], False),
        (IPI_NIVO, "PD-(L)1 + low-dose CTLA-4", [60 / 666], False),
        (IPI_NIVO, "PD-(L)1 + high-dose CTLA-4", [115 / 456], False),
        (IPI_NIVO, "PD-(L)1 + CTLA-4, dose unknown", [115 / 456, 60 / 666], False),
        (["atezolizumab"], "PD-(L)1", [48 / 2799], True),
        (["durvalumab", "tremelimumab"], "PD-(L)1 + low-dose CTLA-4", [60 / 666], True),
    ],
)
def test_a_regimen_gets_its_own_counts_or_is_told_that_they_are_borrowed(
    drugs, regimen, colitis, is_borrowed
):
    result = get_rates(drugs, regimen)
    assert [row.rates["colitis"].any_grade / 100 for row in result.regimens] == pytest.approx(
        colitis, rel=0.03
    )
    assert result.is_substitute == is_borrowed


def test_a_riskier_setting_is_added_only_when_known():
    assert get_rates(["durvalumab"], "PD-(L)1").setting_regimens == ()
    [extra] = get_rates(["durvalumab"], "PD-(L)1", chest_radiotherapy=1).setting_regimens
    assert extra.rates["pneumonitis"].any_grade == 9.4
    assert find_published_rates(["nivolumab"], {}).regimens == ()


def test_the_table_names_only_what_exists_and_covers_every_kind_of_regimen():
    assert all(get_rates([], level).regimens for level in REGIMEN_COLUMN.levels)
    for row in load_regimen_rates():
        assert row.drugs <= DRUGS.keys()
        assert {condition.feature for condition in row.when} <= feature_set("ici").definitions.keys()
        assert all((rate.severe or 0) <= (rate.any_grade or 100) for rate in row.rates.values())
