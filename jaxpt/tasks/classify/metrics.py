"""The metrics of classification and regression, as GLUE defines them."""

import numpy as np


def class_metrics(
    truth: np.ndarray, predicted: np.ndarray, classes: int, positive: int | None
) -> dict[str, float | None]:
    """F1 is that of the positive class if there is one, and else the mean over classes."""
    hits = np.bincount(truth[truth == predicted], minlength=classes).astype(float)
    actual, claimed = (np.bincount(x, minlength=classes).astype(float) for x in (truth, predicted))
    total, occurring = float(len(truth)), actual + claimed
    f1 = 2 * hits / np.maximum(occurring, 1)
    spread = np.sqrt((total**2 - actual @ actual) * (total**2 - claimed @ claimed))
    return {
        "accuracy": float(hits.sum() / total),
        "f1": float(f1[occurring > 0].mean() if positive is None else f1[positive]),
        "matthews": float((hits.sum() * total - actual @ claimed) / spread) if spread else 0.0,
    }


def score_metrics(truth: np.ndarray, predicted: np.ndarray) -> dict[str, float | None]:
    """A correlation with a constant is undefined."""
    from scipy import stats

    varies = np.ptp(truth) > 0 and np.ptp(predicted) > 0
    return {
        "pearson": float(stats.pearsonr(truth, predicted).statistic) if varies else None,
        "spearman": float(stats.spearmanr(truth, predicted).statistic) if varies else None,
        "rmse": float(np.sqrt(np.mean(np.square(truth - predicted)))),
    }
