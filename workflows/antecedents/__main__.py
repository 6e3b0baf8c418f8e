"""Evaluate coreference resolution on LitBank's gold mentions, cross-validated by document.

ARCHIVE is a zip of the directory coref/tsv in dbamman/litbank (Bamman, Lewke and Mansoor, 2020; CC BY 4.0).
"""

from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

import click
import dask
import numpy as np
from distributed import Client
from scipy import sparse

from workflows.antecedents import litbank, models
from workflows.antecedents.scoring import compute_f1_scores


def run_fold(texts: list[litbank.AnnotatedText], test_indices: np.ndarray) -> dict[str, list[np.ndarray]]:
    """Train on the other texts, and return each method's cluster labels for the texts `test_indices`."""
    features = sparse.csr_array(litbank.build_feature_matrix())
    documents = [models.Document(text.clusters, litbank.encode_pairs(text)) for text in texts]
    training = [document for index, document in enumerate(documents) if index not in test_indices]
    antecedent_scores = {
        reduction: models.fit_scores(models.make_antecedent_loss(training, reduction), features)
        for reduction in ("sum", "max")
    }
    pairwise_scores = models.fit_scores(models.make_pairwise_loss(training, features.shape[0]), features)
    predictions = defaultdict(list)
    for index in test_indices:
        text = texts[index]
        document = documents[index]
        predictions["Exact string match"].append(text.string_ids)
        labels = models.cluster_by_correlation(document, pairwise_scores, np.arange(len(text.clusters)))
        predictions["Pairwise, correlation clustering"].append(labels)
        for reduction, scores in antecedent_scores.items():
            labels = models.label_components(models.predict_antecedents(document, scores))
            predictions[f"Antecedents, {reduction}"].append(labels)
        labels = models.predict_hybrid_clusters(
            document, pairwise_scores, antecedent_scores["sum"], text.is_proper
        )
        predictions["Hybrid"].append(labels)
    return dict(predictions)


@click.command(help=__doc__)
@click.argument("archive", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--folds", default=10)
@click.option("--scheduler", metavar="ADDRESS")
def main(archive: Path, folds: int, scheduler: str | None) -> None:
    texts = litbank.read_archive(archive)
    delayed_texts = dask.delayed(texts, traverse=False)
    splits = np.array_split(np.arange(len(texts)), folds)
    with Client(scheduler) if scheduler else nullcontext():
        results = dask.compute(*(dask.delayed(run_fold)(delayed_texts, indices) for indices in splits))
    print("| Method | B³ F1 | MUC F1 |\n|---|---|---|")
    for method in results[0]:
        predictions = [labels for fold in results for labels in fold[method]]
        b_cubed, muc = compute_f1_scores((text.clusters for text in texts), predictions)
        print(f"| {method} | {b_cubed:.3f} | {muc:.3f} |")


if __name__ == "__main__":
    main()
