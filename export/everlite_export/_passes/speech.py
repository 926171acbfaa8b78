"""The passes that every speech model goes through."""

from everlite_export._checkpoint.matrix import Matrix
from everlite_export._ops.network import Network
from everlite_export._passes import basis, fold, quantize
from everlite_export._tflite.graph import DType, Stored


def run_speech_passes(network: Network, weights: DType) -> dict[Matrix, Stored]:
    fold.fold_scales(network)
    types = quantize.speech_types(network, weights)
    basis.spread_outliers(network, {matrix for matrix, dtype in types.items() if dtype == "int4"})
    return quantize.round_all(quantize.speech_types(network, weights))  # of the matrices as they are now
