from functools import partial

from difftopo import plot, signals
from tests.surface.calls import Call
from tests.surface.plot import drawing

ONE, TWO, MANY = [(48,)], [(48,), (48,)], [(3, 48)]


def differentiable(function, shapes=ONE, visits=1, **options):
    """One visit checks each input."""
    return Call(partial(function, **options), shapes, visits)


def hard(function, shapes=ONE, visits=1, **options):
    return Call(partial(function, **options), shapes, visits, gradient=False)


def seeded(function, **options):
    """NumPy draws the shuffles, which a compiler cannot trace."""
    return Call(partial(function, seed=0, **options), ONE, 1, transforms=False)


def walk(function):
    """Noise has no embedding to find."""
    return lambda x: function((x / 8 + 0.3).cumsum(-1).sin())


CALLS = {
    "plot.patterns": drawing(lambda x, ax: plot.patterns(signals.uniformity_test(x), ax=ax), *MANY),
    "signals.windows": differentiable(signals.windows, visits=0, size=8, stride=3),
    "signals.moving_average": differentiable(signals.moving_average, window=5),
    "signals.delay_embedding": differentiable(signals.delay_embedding, dimension=3, delay=2),
    "signals.choose_delay": hard(walk(signals.choose_delay), [(200,)]),
    "signals.choose_dimension": hard(walk(partial(signals.choose_dimension, delay=4)), [(200,)]),
    "signals.choose_embedding": Call(
        walk(signals.choose_embedding), [(200,)], 4, gradient=False, on_host=True
    ),
    "signals.false_neighbors": hard(signals.false_neighbors, delay=2, max_dimension=3),
    "signals.entropy": differentiable(signals.entropy),
    "signals.entropy/tsallis": differentiable(
        signals.entropy, kind="tsallis", order=2, normalize=True
    ),
    "signals.histogram_entropy": hard(signals.histogram_entropy),
    "signals.threshold_words": hard(signals.threshold_words, visits=2, thresholds=[0.3, 0.6]),
    "signals.quantile_symbols": hard(signals.quantile_symbols, bins=4),
    "signals.symbol_counts": hard(lambda x: signals.symbol_counts((3 * x).long(), 3)),
    "signals.ordinal_patterns": hard(signals.ordinal_patterns),
    "signals.ordinal_probabilities": hard(signals.ordinal_probabilities),
    "signals.permutation_entropy": hard(signals.permutation_entropy),
    "signals.pattern_ranks": Call(
        lambda x: signals.pattern_ranks(3), ONE, gradient=False, on_host=True
    ),
    "signals.forbidden_patterns": hard(signals.forbidden_patterns),
    "signals.tied_share": hard(signals.tied_share),
    "signals.uniformity_test": hard(signals.uniformity_test),
    "signals.soft_ordinal_patterns": differentiable(signals.soft_ordinal_patterns),
    "signals.soft_permutation_entropy": differentiable(signals.soft_permutation_entropy, visits=2),
    "signals.spike_intervals": differentiable(
        lambda x: signals.spike_intervals(x, 0.5).nan_to_num()
    ),
    "signals.spike_pattern_counts": hard(signals.spike_pattern_counts, visits=2, threshold=0.5),
    "signals.block_surrogates": seeded(signals.block_surrogates, count=3, block=5),
    "signals.break_ties": hard(signals.break_ties, seed=0),
    "signals.analytic_signal": differentiable(lambda x: signals.analytic_signal(x).imag),
    "signals.hilbert": differentiable(signals.hilbert, smooth=3),
    "signals.hilbert_features": differentiable(signals.hilbert_features),
    "signals.order_parameter": differentiable(signals.order_parameter, MANY),
    "signals.epoch_change": seeded(signals.epoch_change, block=4, epoch=3),
    "signals.hilbert_change": seeded(signals.hilbert_change, block=4, epoch=3),
    "signals.autocorrelation": differentiable(signals.autocorrelation),
    "signals.cross_correlation": differentiable(signals.cross_correlation, TWO, 2, max_lag=5),
    "signals.correlation_matrix": differentiable(signals.correlation_matrix, MANY),
    "signals.strongest_correlation": differentiable(signals.strongest_correlation, MANY, max_lag=3),
    "signals.mutual_information": hard(signals.mutual_information, TWO),
    "signals.transfer_entropy": hard(signals.transfer_entropy, TWO),
    "signals.mutual_information_matrix": hard(signals.mutual_information_matrix, MANY),
    "signals.transfer_entropy_matrix": hard(signals.transfer_entropy_matrix, MANY),
}
