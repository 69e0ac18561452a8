"""Random forests of the peer's size under the shipped model ids, fitted to noise for timing."""

import msgspec
import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier

from model_artifacts.catalog import Catalog
from training.export import Column, LinearCalibration, describe, design, export, save

FEATURE_NAMES = ("albumin", "nlr", "hemoglobin", "alt", "liver_test_ratio", "age")


def write_forests(output_directory):
    columns = [Column(name, name, impute=0.0) for name in FEATURE_NAMES]
    for seed, model in enumerate(Catalog().get_service_models("ici-risk")):
        rng = np.random.default_rng(seed)
        frame = pd.DataFrame(rng.normal(size=(2000, len(FEATURE_NAMES))), columns=FEATURE_NAMES)
        forest = RandomForestClassifier(100, max_depth=4, random_state=seed)
        forest.fit(design(columns, frame), rng.random(2000) < 0.3)
        card = msgspec.structs.asdict(model.card) | {"features": describe(columns, frame)}
        del card["format"], card["sha256"]
        save(output_directory, export(forest, columns, frame, calibration=LinearCalibration(4, -2)), **card)
