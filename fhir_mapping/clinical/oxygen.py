"""The level of oxygen support, on the scale that grades cytokine release syndrome."""

from datetime import datetime

from msgspec.structs import replace

from fhir_mapping.chart.gaps import build_gap
from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import CodedResult
from fhir_mapping.chart.view import ChartView
from fhir_mapping.fhir.times import MAX_DATETIME
from fhir_mapping.terminology.oxygen_devices import MAX_LOW_FLOW_L_PER_MIN, parse_device
from immune_cds_core.values import FeatureValue, GapCause, Known, build_feature, merge_gaps

# 6 L/min by cannula gives about 44%
MAX_LOW_FLOW_FIO2 = 44
ROOM_AIR_FIO2 = 21


def get_oxygen_support(view: ChartView, since: datetime, until: datetime = MAX_DATETIME) -> FeatureValue:
    """Return the level of oxygen support between `since` and `until`.

    The value is 0 for none, 2 for low flow, 3 for high flow or a mask, and 4 for positive pressure.
    """
    flow, fio2 = (view.get_measurements(name, since, until) for name in ("oxygen_flow", "fio2"))
    device = _get_latest_device(view.get_coded_results("oxygen_device").filter_by_time(since, until))
    values = [replace(device, gaps=())] if isinstance(device, Known) else []
    for results, room_air_value, low_flow_limit, unit in (
        (flow, 0, MAX_LOW_FLOW_L_PER_MIN, " L/min"),
        (fio2, ROOM_AIR_FIO2, MAX_LOW_FLOW_FIO2, "%"),
    ):
        for result in results.records[-1:]:
            if result.is_above(low_flow_limit):
                grade = 3
            elif result.is_above(room_air_value):
                grade = 2
            else:
                grade = 0
            note = f"oxygen {result.comparator or ''}{result.value:g}{unit}"
            values.append(Known.from_record(float(grade), result, note=note))
    max_value = max(values, key=lambda known: known.value, default=None)
    return build_feature(max_value, merge_gaps([flow.gaps, fio2.gaps, device.gaps]))


def _get_latest_device(answers: QueryResult[CodedResult]) -> FeatureValue:
    """Return the highest grade among the devices that were charted last."""
    device_results = [answer for answer in answers.records if answer.text or answer.codes]
    values = []
    gaps = list(answers.gaps)
    for answer in device_results:
        if answer.time != device_results[-1].time:
            continue
        text = answer.text or " ".join(sorted(answer.codes)).lower()
        device = parse_device(text)
        if device.grade is not None:
            values.append(Known.from_record(float(device.grade), answer, note=device.name))
        if not device.is_fully_parsed:
            detail = "a device that we do not know"
            cause = GapCause.UNRECOGNISED_CODE
            gap = build_gap("vitals", cause, detail, "oxygen_device", answer.time, answer.source, text[:40])
            gaps.append(gap)
    return build_feature(max(values, key=lambda known: known.value, default=None), gaps)
