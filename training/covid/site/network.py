"""The dynamic Bayesian network of the four cytokines, unrolled over the four intervals.

An edge joins two cytokines of one interval, or points into the next interval. The edges into each interval
are therefore learned separately, without imputation, from the patients measured in it and in the previous
one.
"""

from collections import Counter
from dataclasses import dataclass

import networkx as nx
import numpy as np
import pandas as pd
from pgmpy.causal_discovery import ExpertKnowledge, HillClimbSearch
from pgmpy.structure_score import BaseStructureScore
from scipy.stats import norm

from training.covid.site.cytokines import CYTOKINE_MEAN_LABELS, INTERVALS, DayInterval
from training.evaluation.metrics import ReportTable

MIN_PATIENTS = 30

type Edge = tuple[str, str]


@dataclass(frozen=True)
class CytokineNetwork:
    graph: nx.DiGraph  # edges have `stability`, and `direction`: the fraction of resamples that agree
    patient_counts: dict[DayInterval, int]  # available for learning the edges into each interval

    def tabulate_edges(self) -> ReportTable:
        edges = sorted(self.graph.edges(data=True), key=lambda edge: -edge[2]["stability"])
        return [
            {
                "from": CYTOKINE_MEAN_LABELS[source],
                "to": CYTOKINE_MEAN_LABELS[target],
                "stability": attributes["stability"],
                "this way": attributes["direction"],
            }
            for source, target, attributes in edges
        ]

    def tabulate_centralities(self) -> ReportTable:
        betweenness = nx.betweenness_centrality(self.graph, normalized=False)
        return [
            {
                "cytokine": CYTOKINE_MEAN_LABELS[node],
                "edges in": self.graph.in_degree(node),
                "edges out": self.graph.out_degree(node),
                "betweenness": round(betweenness[node], 2),
            }
            for node in CYTOKINE_MEAN_LABELS
            if node in self.graph
        ]


class GaussianBIC(BaseStructureScore):  # type: ignore[misc]
    """pgmpy's `BICGauss` up to a constant, computed from one covariance matrix for speed."""

    def __init__(self, data: pd.DataFrame) -> None:
        super().__init__(data)
        self.covariance = np.cov(data.to_numpy().T, ddof=0) + 1e-9 * np.eye(data.shape[1])

    def _local_score(self, variable: int, parents: tuple[int, ...]) -> float:
        family = [self.variables.index(name) for name in (variable, *parents)]
        variance = 1 / np.linalg.inv(self.covariance[np.ix_(family, family)])[0, 0]
        return float(-(len(self.data) * np.log(variance) + len(parents) * np.log(len(self.data))) / 2)


def learn_network(patients: pd.DataFrame, resample_count: int, seed: int) -> CytokineNetwork:
    """Learn the network's structure, and the stability of each edge.

    Stability is the fraction of bootstrap resamples that have the edge in either direction.
    """
    graph = nx.DiGraph()
    patient_counts = {}
    rng = np.random.default_rng(seed)
    for previous_interval, interval in zip([None, *INTERVALS], INTERVALS, strict=False):
        previous_names = _get_measured_names(patients, previous_interval)
        current_names = _get_measured_names(patients, interval)
        rows = patients[[*previous_names, *current_names]].dropna()
        is_measured = current_names and (previous_names or previous_interval is None)
        patient_counts[interval] = len(rows) if is_measured else 0
        if patient_counts[interval] < MIN_PATIENTS:
            continue
        # Use normal scores, since cytokines are skewed and often at the assay's detection limit.
        scores = (rows.rank() / (len(rows) + 1)).apply(norm.ppf)
        bootstrap_samples = (
            scores.sample(frac=1, replace=True, random_state=rng) for _ in range(resample_count)
        )
        edge_counts = Counter(
            edge for sample in bootstrap_samples for edge in _search_edges(sample, previous_names, rng)
        )
        graph.add_nodes_from(rows)
        for source, target in _search_edges(scores, previous_names, rng):
            stability = (edge_counts[source, target] + edge_counts[target, source]) / resample_count
            graph.add_edge(
                source,
                target,
                stability=round(stability, 2),
                direction=round(edge_counts[source, target] / resample_count, 2),
            )
    return CytokineNetwork(graph, patient_counts)


def _get_measured_names(patients: pd.DataFrame, interval: DayInterval | None) -> list[str]:
    names = interval.feature_names if interval else []
    return [name for name in names if name in patients and patients[name].count() >= MIN_PATIENTS]


def _search_edges(scores: pd.DataFrame, previous_names: list[str], rng: np.random.Generator) -> list[Edge]:
    """Return the edges that hill climbing finds, with none pointing into `previous_names`.

    If both directions of an edge fit equally well, pgmpy takes the first in set order. The nodes are
    therefore numbered: integer hashes are the same in every run, unlike string hashes. The numbering is
    random, so neither direction is favoured.
    """
    names = rng.permutation(list(scores.columns)).tolist()
    numbered_scores = pd.DataFrame(scores[names].to_numpy())
    forbidden_edges = [
        (source, target)
        for source in numbered_scores
        for target in map(names.index, previous_names)
        if source != target
    ]
    search = HillClimbSearch(
        GaussianBIC(numbered_scores),
        tabu_length=0,
        expert_knowledge=ExpertKnowledge(forbidden_edges=forbidden_edges),
        return_type="dag",
        show_progress=False,
    )
    edges = search.fit(numbered_scores).causal_graph_.edges()
    return sorted((names[source], names[target]) for source, target in edges)
