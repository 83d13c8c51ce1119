"""Ranks sentences against a query with MiniLM, and draws which of their words mattered."""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from matplotlib import colormaps
from matplotlib.figure import Figure
from tokenizers import Padding, Tokenizer, Truncation

import numkern as nk
import numkern.onnx

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
WORDS = "embeddings.word_embeddings.weight"
MOST_TOKENS, MOST_SHOWN, SHOWN_LETTERS = 256, 8, 90
QUERY = "How do I keep bread from going stale?"
SENTENCES = [
    "The train to the coast leaves every hour from the north station.",
    "Wrap the loaf in cloth and freeze what you will not eat in two days.",
    "Knead the dough until it is smooth, then let it rise overnight.",
    "The central bank kept interest rates unchanged this month.",
    "An airtight tin stops biscuits from going soft.",
    "Our cat sleeps on the windowsill all afternoon.",
]


def embedded(model: numkern.onnx.Model, weights: dict[str, Any], ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """For each sentence, the sum of its tokens' vectors, scaled to length 1."""
    tokens = model.apply(weights, input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
    total = (tokens * mask[..., None].astype(np.float32)).sum(1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


def saliencies(model: numkern.onnx.Model, ids: np.ndarray, mask: np.ndarray, query: np.ndarray) -> np.ndarray:
    """What each token adds to its sentence's score: the mean gradient as all their vectors grow from nothing.

    These are the integrated gradients of Sundararajan and others (2017). Each token gets a row of the word table
    to itself, so that repeated words have gradients of their own.
    """
    table, rows = model.weights[WORDS], np.arange(ids.size).reshape(ids.shape)

    def total_score(lengths: np.ndarray) -> np.ndarray:
        own = (table[ids] * lengths[..., None]).reshape(ids.size, -1)
        words = np.pad(own, ((0, len(table) - ids.size), (0, 0)))
        return (embedded(model, {WORDS: words}, rows, mask) @ query).sum()

    step = nk.fuse(nk.value_and_grad(total_score), freeze=True)
    return np.mean([step(np.full(ids.shape, length, np.float32))[1] for length in np.linspace(0.025, 0.975, 20)], 0)


def draw(query: str, rows: list[tuple[float, list[str], np.ndarray]], path: Path) -> None:
    """Each row has a sentence's score, its tokens and their saliencies."""
    figure = Figure((10, 0.8 + 0.4 * len(rows)), layout="constrained")
    axes, largest = figure.subplots(), max(abs(values).max(initial=0) for *_, values in rows) or 1
    style: dict[str, Any] = {"family": "monospace", "ha": "center", "va": "center", "parse_math": False}
    for line, (_, tokens, values) in enumerate(rows):
        end = -1
        for token, value in zip(tokens, values, strict=True):
            start, letters = end + (not token.startswith("##")), token.removeprefix("##")  # which continues a word
            if (end := start + len(letters)) <= SHOWN_LETTERS:
                axes.barh(line, len(letters), 0.7, start, color=colormaps["RdBu_r"](0.5 + 0.35 * value / largest))
                axes.text((start + end) / 2, line, letters, **style)
    axes.set(xlim=(0, SHOWN_LETTERS), xticks=[], ylim=(len(rows) - 0.5, -0.5), frame_on=False)
    axes.set(xlabel="Red words raise the score, and blue ones lower it", ylabel="Similarity")
    axes.set_yticks(range(len(rows)), [f"{score:.2f}" for score, *_ in rows])
    axes.set_title(query, parse_math=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--plot", type=Path, default=Path("search.png"), metavar="FILE", help="default: search.png")
    arguments = parser.parse_args()
    try:
        model = numkern.onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
        tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    except OSError as error:
        sys.exit(f"Cannot get {REPOSITORY} from Hugging Face: {error}")

    texts = [arguments.query, *arguments.sentences]
    encodings = tokenizer.encode_batch(texts, padding=Padding(), truncation=Truncation(MOST_TOKENS))
    ids, mask = np.array([each.ids for each in encodings]), np.array([each.attention_mask for each in encodings])
    query, *vectors = embedded(model, {}, ids, mask)
    scores = np.array(vectors) @ query
    ranking = np.argsort(-scores)
    for n in ranking:
        print(f"{scores[n]:5.2f}  {arguments.sentences[n]}")

    best = ranking[:MOST_SHOWN]
    rows = []
    for n, values in zip(best, saliencies(model, ids[1 + best], mask[1 + best], query), strict=True):
        words = slice(1, mask[1 + n].sum() - 1)  # between the marks of the start and the end
        rows.append((scores[n], list(map(tokenizer.id_to_token, ids[1 + n, words])), values[words]))
    try:
        draw(arguments.query, rows, arguments.plot)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot write {arguments.plot}: {error}")
    print(f"The picture is in {arguments.plot}")


if __name__ == "__main__":
    main()
