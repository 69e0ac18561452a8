"""Simulated recordings, for tests, benchmarks and demonstrations. No model is fitted to them."""

from datetime import date, datetime
from pathlib import Path

import edfio
import numpy as np

from eeg_features.arrays import FloatArray

# How far back each electrode is, from 0 at the forehead to 1 at the occiput.
POSTERIOR_POSITIONS = {
    **dict.fromkeys(("Fp1", "Fp2"), 0.0),
    **dict.fromkeys(("F7", "F3", "Fz", "F4", "F8"), 0.25),
    **dict.fromkeys(("T3", "C3", "Cz", "C4", "T4"), 0.5),
    **dict.fromkeys(("T5", "P3", "Pz", "P4", "T6"), 0.75),
    **dict.fromkeys(("O1", "O2"), 1.0),
}
# By severity: the posterior rhythm, then each diffuse slow activity, as Hz and µV RMS.
RHYTHM_BY_SEVERITY = [(10.0, 14.0), (7.5, 12.0), (7.0, 0.0), (7.0, 0.0), (7.0, 0.0)]
SLOWING_BY_SEVERITY = [[], [(6.5, 3.0)], [(5.0, 10.0)], [(1.5, 16.0), (4.5, 6.0)], [(1.5, 25.0), (5.0, 12.0)]]
FULL_SCALE_UV = 3200.0
# The fraction of a blink, and of a leftward saccade, that reaches each electrode on the left.
BLINK_WEIGHTS = {"Fp1": 1, "F7": 0.5, "F3": 0.45, "T3": 0.15, "C3": 0.15, "T5": 0.04, "P3": 0.06}
SACCADE_WEIGHTS = {"Fp1": 0.5, "F7": 1, "F3": 0.35, "T3": 0.4, "C3": 0.15, "T5": 0.12, "P3": 0.06, "O1": 0.03}
LEFT_COUNTERPARTS = {
    "Fp2": "Fp1",
    "F8": "F7",
    "F4": "F3",
    "T4": "T3",
    "C4": "C3",
    "T6": "T5",
    "P4": "P3",
    "O2": "O1",
}


def simulate_signals(
    severity: int, seconds: int = 600, rate: int = 128, seed: int = 0
) -> dict[str, FloatArray]:
    """Return the signals of nineteen electrodes in µV.

    `severity` 0 is a waking alpha rhythm, 1 a slowed rhythm, 2 diffuse theta, 3 diffuse delta with
    generalised periodic discharges, and 4 burst suppression.
    """
    if severity not in range(5):
        raise ValueError("The severity must be 0, 1, 2, 3 or 4.")
    rng = np.random.default_rng([seed, severity])
    times = np.arange(seconds * rate) / rate
    frequencies = np.fft.rfftfreq(seconds * rate, 1 / rate)
    positions = np.array(list(POSTERIOR_POSITIONS.values()))[:, None]

    def build_spectral_peak(centre: float, width: float, rms: float) -> FloatArray:
        shape = np.exp(-0.5 * ((frequencies - centre) / width) ** 2)
        return np.asarray(rms**2 * shape / shape.sum())

    pink_spectrum = 1 / (1 + frequencies**1.4)
    rhythm_hz, rhythm_rms = RHYTHM_BY_SEVERITY[severity]
    rhythm_power = (0.06 + positions**3) * build_spectral_peak(rhythm_hz, 0.5, rhythm_rms)
    power = 4.5**2 * pink_spectrum / pink_spectrum.sum() + rhythm_power
    power += sum(build_spectral_peak(centre, 0.8, rms) for centre, rms in SLOWING_BY_SEVERITY[severity])
    noise = rng.standard_normal((*power.shape, 2)) @ np.array([1, 1j])
    signals = np.fft.irfft(noise * np.sqrt(power), len(times)) * len(times) / 2
    if severity == 3:
        phase = (times % 0.7 - 0.35) / 0.04
        signals += (times % 60 < 20) * 500 * (1 - positions) * (1 - phase**2) * np.exp(-(phase**2) / 2)
    if severity == 4:
        signals *= 0.015 + np.clip(8 * (np.cos(2 * np.pi * times / 10) - 0.8), 0, 1)
    return dict(zip(POSTERIOR_POSITIONS, signals, strict=True))


def simulate_eye_movements(
    seconds: int, rate: int, blink_uv: float = 200, saccade_uv: float = 0, seed: int = 0
) -> dict[str, FloatArray]:
    """Return the signal to add to each electrode for a blink and a saccade about every 3 s."""
    rng = np.random.default_rng(seed)
    times = np.arange(seconds * rate) / rate
    blink_times, saccade_times = np.cumsum(rng.uniform(1.5, 4.5, (2, seconds)), axis=1)
    vertical = blink_uv * sum(
        np.exp(-(((times - blink_time) / 0.13) ** 2)) for blink_time in blink_times[blink_times < seconds]
    )
    gaze = rng.uniform(-saccade_uv, saccade_uv, seconds + 1)[np.searchsorted(saccade_times, times)]
    horizontal = np.convolve(gaze, np.ones(rate // 20) / (rate // 20), "same")  # a saccade takes 50 ms
    signals: dict[str, FloatArray] = {}
    for name in POSTERIOR_POSITIONS:
        left_name = LEFT_COUNTERPARTS.get(name, name)
        blinks = BLINK_WEIGHTS.get(left_name, 0) * vertical
        saccades = SACCADE_WEIGHTS.get(left_name, 0) * (horizontal if left_name == name else -horizontal)
        signals[name] = blinks + saccades
    return signals


def simulate(
    path: Path,
    severity: int,
    *,
    patient_id: str = "X",
    name: str = "X",
    birth_date: date | None = None,
    start: datetime | None = None,
    seconds: int = 600,
    rate: int = 128,
    seed: int = 0,
) -> Path:
    """Write a simulated EDF+ file to `path` and return `path`. It is 3 MB by default.

    The header stores the wall-clock time of `start`, without its time zone.
    """
    signals = [
        edfio.EdfSignal(
            np.asarray(samples, float),
            rate,
            label=f"EEG {electrode}-Ref",
            physical_dimension="uV",
            physical_range=(-FULL_SCALE_UV, FULL_SCALE_UV),
        )
        for electrode, samples in simulate_signals(severity, seconds, rate, seed).items()
    ]
    edfio.Edf(
        signals,
        patient=edfio.Patient(code=patient_id, name=name.replace(" ", "_"), birthdate=birth_date),
        recording=edfio.Recording(startdate=start.date() if start else None, equipment_code="Simulated"),
        starttime=start.time().replace(microsecond=0) if start else None,
        annotations=(),
    ).write(path)
    return path
