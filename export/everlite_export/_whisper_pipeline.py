"""The stages of Whisper's export."""

from pathlib import Path

from everlite.common.records import read_optional_json
from everlite.format import manifest
from everlite.format.manifest import DIRECT
from everlite.format.seq2seq import CROSS, FUSED_ENCODE, Seq2SeqManifest
from everlite.text import settings as text
from everlite_export import _writing, nn
from everlite_export._checkpoint.byte_level import tokenizer_file
from everlite_export._checkpoint.source import Source
from everlite_export._checkpoint.tensors import TensorFiles
from everlite_export._detector import write_detector
from everlite_export._families import whisper, whisper_config
from everlite_export._ops import ordered
from everlite_export._options import Options
from everlite_export._passes.speech import run_speech_passes
from everlite_export._targets import fused
from everlite_export._targets.cpu_seq2seq import Seq2SeqTarget
from everlite_export._targets.decoder import cache_layout
from everlite_export._targets.lowering import Weights
from everlite_export._targets.tiled import TILE_CHANNELS

_PROCESSOR = "preprocessor_config.json"
_GENERATION = "generation_config.json"


def write_whisper(source: Source, config: nn.Config, options: Options, folder: Path) -> None:
    sizes = whisper_config.read_sizes(config)
    checkpoint = source.fetch([*text.FILES, _PROCESSOR])
    mel = whisper_config.read_mel(nn.Config(read_optional_json(checkpoint / _PROCESSOR), _PROCESSOR), sizes)
    generation = nn.Config(read_optional_json(checkpoint / _GENERATION), _GENERATION)
    alignment_heads = whisper_config.read_alignment_heads(generation, sizes)
    settings = text.read_text_settings(tokenizer_file(source, folder.parent / "tokenizer"), sizes.vocab_size)
    tokens, languages = whisper_config.read_tokens(settings.tokenizer, generation, sizes)

    files = TensorFiles.of(source)
    network = whisper.build(nn.Builder(lambda: files), sizes, alignment_heads)
    files.require_all_claimed()
    # The decoder's outliers cause most of int8's error, and it has so few rows that spreading them costs little.
    weights = Weights(run_speech_passes(network, options.weights, delicate=ordered(network.decoder["hidden"])))
    encoder = cache_layout(ordered(network.hidden), options.cache)
    cache = cache_layout(ordered(network.decoder["hidden"]), options.cache)

    target = Seq2SeqTarget(network, weights, sizes.frames, encoder, cache)
    fused_graphs = target.fused() + target.without_attention()
    direct_graphs = []
    if options.weights != "float32":
        direct_graphs = target.direct()
    tiled_graphs = []
    if options.weights == "int8" and not sizes.width % TILE_CHANNELS:
        tiled_graphs = target.tiled()
    tables = _writing.write_graphs(source, target.portable() + fused_graphs + direct_graphs + tiled_graphs, folder)
    if tiled_graphs:
        tiled_graphs += [graph for graph in direct_graphs if graph.name not in (DIRECT + FUSED_ENCODE, DIRECT + CROSS)]
    (folder / manifest.TOKENIZER).write_bytes(settings.files[manifest.TOKENIZER])
    write_detector(folder)
    description = Seq2SeqManifest(
        **_writing.contents(source, "whisper", folder),
        options={"weights": options.weights, "cache": options.cache},
        fused=fused.describe(fused_graphs),
        direct=fused.describe(direct_graphs),
        tiled=fused.describe(tiled_graphs),
        tables=tables or None,
        mel=mel,
        frames=sizes.frames,
        width=sizes.width,
        vocabulary=sizes.vocab_size,
        max_context=sizes.max_position,
        encoder=encoder,
        cache=cache,
        tokens=tokens,
        languages=languages,
        suppress_tokens=settings.suppress_tokens,
        begin_suppress_tokens=settings.begin_suppress_tokens,
        alignment_heads=alignment_heads,
    )
    description.write(folder)
