"""Evaluate Gaussian classifiers on the USPS digits (Le Cun et al., 1990), tuned on the training set alone.

DIRECTORY contains usps_train.npz and usps_test.npz, with the arrays X and labels; or zip.train and zip.test,
optionally gzipped, with one row for each image and its digit in the first column.
"""

import time
from contextlib import nullcontext
from pathlib import Path

import click
import numpy as np
from distributed import Client

import dcq_dask as dcq

MODELS = ("diagonal", "factor", "trace-norm", "sparse")


def load_digits(directory: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the flattened images and the labels of `split`, which is "train" or "test"."""
    archive = directory / f"usps_{split}.npz"
    if archive.exists():
        with np.load(archive) as arrays:
            return arrays["X"], arrays["labels"]
    text_file = next(directory.glob(f"zip.{split}*"), None)
    if not text_file:
        raise click.UsageError(f"{directory} has neither {archive.name} nor zip.{split}.")
    table = np.loadtxt(text_file)
    return table[:, 1:], table[:, 0].astype(int)


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--model", "models", multiple=True, type=click.Choice(MODELS), default=MODELS)
@click.option("--scheduler", metavar="ADDRESS")
def main(directory: Path, models: tuple[str, ...], scheduler: str | None) -> None:
    training = load_digits(directory, "train")
    test = load_digits(directory, "test")
    print("| Model | Regularization | Noise prior, pooling | CV error | Test error | Ranks | Seconds |")
    print("|---" * 7 + "|")
    with Client(scheduler) if scheduler else nullcontext(False) as client:
        for model in models:
            start = time.perf_counter()
            classifier = dcq.GaussianClassifier(model, client=client).fit(*training)
            cells = [
                model,
                f"{classifier.regularization_:.3g}",
                f"{classifier.noise_prior_:g}, {classifier.pooling_:g}",
                f"{classifier.cv_results_['error'].min():.2%}",
                f"{1 - classifier.score(*test):.2%}",
                ", ".join(map(str, classifier.ranks_)) if classifier.ranks_.any() else "",
                f"{time.perf_counter() - start:.0f}",
            ]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
