"""The stages of an embedding model's export."""

import json
from pathlib import Path

from everlite import Error, Tokenizer
from everlite.common.records import read_optional_json
from everlite.format import manifest
from everlite.format.embedding import FUSED_ENCODE, MAX_LENGTH, TILED_ENCODE, EmbeddingManifest, Framing, Pooling
from everlite.text import settings as text
from everlite.text import tokenizer_config
from everlite_export import _ops as ops
from everlite_export import _trial, _writing, nn
from everlite_export._checkpoint.names import encoder_name
from everlite_export._checkpoint.sentence_transformers import Recipe, read_recipe
from everlite_export._checkpoint.source import MODULES, Source
from everlite_export._checkpoint.tensors import TensorFiles
from everlite_export._families import ENCODERS, FAMILIES, dense
from everlite_export._options import Options
from everlite_export._passes import basis, fold, quantize
from everlite_export._targets import embedding, fused
from everlite_export._targets.decoder import cache_layout
from everlite_export._targets.direct import DirectLowering
from everlite_export._targets.lowering import Lowering, Weights
from everlite_export._targets.tiled import TiledLowering

_PROBE = "a"


def is_embedding_model(source: Source, config: nn.Config) -> bool:
    """A decoder is one only if sentence-transformers' files say so."""
    model_type = str(config.get("model_type"))
    return (model_type in ENCODERS and model_type not in FAMILIES) or source.has(MODULES)


def _frame(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that go before and after every text."""
    own = tokenizer.encode(_PROBE, add_special_tokens=False)
    framed = tokenizer.encode(_PROBE)
    for start in range(len(framed)):
        if own and framed[start : start + len(own)] == own:
            return framed[:start], framed[start + len(own) :]
    raise Error(f"{manifest.TOKENIZER} does more to a text than put special tokens around it, which is not supported")


def _framing(folder: Path, recipe: Recipe, tokenizer: Tokenizer, max_position: int) -> Framing:
    c = nn.Config(read_optional_json(folder / tokenizer_config.CONFIG), tokenizer_config.CONFIG)
    wanted = recipe.max_length or c.integer("model_max_length", MAX_LENGTH, high=1 << 128)  # 1e30 stands for none
    prefix, suffix = _frame(tokenizer)
    return Framing(
        max_length=min(wanted, max_position, MAX_LENGTH),
        prefix=prefix,
        suffix=suffix,
        truncation_side="left" if c.choice("truncation_side", ["left", "right"], "right") == "left" else "right",
        prompts=recipe.prompts,
        default_prompt=recipe.default_prompt,
    )


def _lower_casing(tokenizer: Tokenizer) -> bytes:
    """Its tokenizer.json, with a step that lowers the case before all others."""
    values = json.loads(tokenizer.source)
    steps = [{"type": "Lowercase"}, *filter(None, [values.get("normalizer")])]
    return json.dumps(values | {"normalizer": {"type": "Sequence", "normalizers": steps}}).encode()


def _pooling(recipe: Recipe, network: nn.EncoderNetwork) -> Pooling:
    head_width = network.vectors.width if network.vectors else None
    width = head_width or len(recipe.modes) * network.states.width
    kept = min(width, recipe.truncate_dim or width)
    return Pooling(recipe.modes, recipe.include_prompt, head_width, recipe.normalise, kept)


def _is_bert(network: nn.EncoderNetwork) -> bool:
    return any(isinstance(node, ops.LayerNorm) for node in network.nodes())


def _run_passes(network: nn.EncoderNetwork, options: Options) -> Weights:
    fold.fold_scales(network)
    fold.fold_post_norms(network)
    if options.weights != "float32":
        # After a LayerNorm or a GELU the factors are an operation of their own, and on BERT they gain nothing.
        basis.change_basis(network, with_factors=not _is_bert(network))
    return Weights(quantize.round_all(quantize.text_types(network, options.weights)))


def write_embedding(source: Source, config: nn.Config, options: Options, folder: Path) -> None:
    options.require_plain(source.name, "an embedding")
    if str(config.get("model_type")) not in ENCODERS:
        raise config.refuse("model_type", f"for embeddings, {', '.join(ENCODERS)}")
    model_type = config.get("model_type")
    recipe = read_recipe(source)
    network = ENCODERS[model_type](nn.Builder(lambda: TensorFiles.of(source, encoder_name)), config)
    network.vectors = dense.build(len(recipe.modes) * network.states.width, recipe.layers)
    checkpoint = source.fetch(text.FILES)
    tokenizer, tokenizer_file = text.read_tokenizer(checkpoint, network.vocabulary)
    framing = _framing(checkpoint, recipe, tokenizer, network.max_position)

    weights = _run_passes(network, options)
    nodes = ops.ordered(network.states)
    layout = cache_layout(nodes, options.cache)
    heads = embedding.lower_head(network, weights, Lowering)
    portable_graph = embedding.lower_portable(network, weights, layout)
    fused_graph = embedding.lower_fused(FUSED_ENCODE, network, weights, layout, Lowering)
    direct_graphs = []
    if options.weights != "float32":
        direct_graphs.append(embedding.lower_fused(FUSED_ENCODE, network, weights, layout, DirectLowering))
        direct_graphs += embedding.lower_head(network, weights, DirectLowering)
    graphs = [portable_graph, fused_graph, *heads, *direct_graphs]
    tiled = None
    if options.weights == "int8" and _is_bert(network):
        tiled_graph = embedding.lower_fused(TILED_ENCODE, network, weights, layout, TiledLowering)
        if any(operator.code == manifest.TILED_LINEAR for operator in tiled_graph.operators):
            graphs.append(tiled_graph)
            tiled = fused.describe([tiled_graph, *direct_graphs[1:]])  # with the same head
    tables = _writing.write_graphs(source, graphs, folder)
    (folder / manifest.TOKENIZER).write_bytes(_lower_casing(tokenizer) if recipe.lower_case else tokenizer_file)
    attends = [node for node in nodes if isinstance(node, ops.Attend)]
    description = EmbeddingManifest(
        **_writing.contents(source, model_type, folder),
        options={"weights": options.weights, "cache": options.cache},
        fused=fused.describe([fused_graph, *heads]),
        direct=fused.describe(direct_graphs),
        tiled=tiled,
        tables=tables or None,
        hidden_size=network.states.width,
        heads=attends[0].width // attends[0].head_dim,
        vocabulary=network.vocabulary,
        attention=layout,
        causal=not isinstance(attends[0], ops.AttendAll),
        positions=network.positions,
        framing=framing,
        pooling=_pooling(recipe, network),
    )
    description.write(folder)
    _trial.try_out(folder)
