"""Shows the words nearest to some words, with their cosines.

jaxpt neighbors MODEL king paris                 each word's own neighbours
jaxpt neighbors MODEL king woman --minus man     those of king + woman - man
jaxpt neighbors MODEL german river --sum         those of german + river
jaxpt neighbors MODEL king paris --plot map.png  a picture as well

With a contextual encoder, it shows the uses of a word in a file that are nearest to one use:

jaxpt neighbors MODEL play --context "She wrote a play." --corpus sentences.txt
"""

import argparse

from jaxpt.cli.common import add_model_arguments, load_model, print_table
from jaxpt.models import require
from jaxpt.utils.console import notice, printable
from jaxpt.utils.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("words", metavar="WORD", nargs="+")
    parser.add_argument(
        "--minus",
        metavar="WORD",
        nargs="+",
        action="extend",
        default=[],
        help="subtract these from the sum of the words",
    )
    parser.add_argument("--sum", action="store_true", help="add the words up into one query")
    parser.add_argument(
        "--topn", type=int, default=10, metavar="N", help="neighbours to show (default: 10)"
    )
    parser.add_argument("--plot", metavar="FILE", help="draw the words in a .png, .svg or .pdf")
    uses = parser.add_argument_group("a word in context")
    uses.add_argument("--context", metavar="SENTENCE", help="a sentence that holds the word")
    uses.add_argument("--corpus", metavar="FILE", help="the text to search, a sentence a line")
    uses.add_argument(
        "--layer", type=int, metavar="N", help="the states to compare, from 0 (default: the top)"
    )


def run(args: argparse.Namespace) -> None:
    if args.topn < 1:
        raise UserError(f"--topn must be at least 1, not {args.topn}.")
    if (args.context, args.corpus, args.layer) == (None, None, None):
        _show_words(args)
    else:
        _show_uses(args)


def _show_uses(args: argparse.Namespace) -> None:
    from jaxpt.data.readers import read_lines
    from jaxpt.encoder import Encoder
    from jaxpt.evaluation.word_vectors import nearest_uses

    if args.context is None or args.corpus is None:
        raise UserError("To compare the uses of a word, give both --context and --corpus.")
    if len(args.words) > 1 or args.minus or args.sum or args.plot:
        raise UserError(
            "--context takes one WORD, and none of --minus, --sum and --plot. Quote a phrase."
        )
    (word,), layer = args.words, -1 if args.layer is None else args.layer
    model = require(load_model(args), Encoder, "--context")  # type: ignore[type-abstract]
    nearest = nearest_uses(model, word, args.context, read_lines(args.corpus), args.topn, layer)
    if not nearest:
        raise UserError(f"{word!r} does not occur in {args.corpus}. Give a larger corpus.")
    rows = [(cosine, use.line, use.excerpt()) for cosine, use in nearest]
    print_table(rows, header=("cosine", "line", "use"))


def _show_words(args: argparse.Namespace) -> None:
    from jaxpt.encoder import Encoder
    from jaxpt.formats.plots import draw_word_map, picture_format
    from jaxpt.models import WordVectors

    if args.plot:
        picture_format(args.plot)
    loaded = load_model(args)
    if isinstance(loaded, Encoder) and not isinstance(loaded, WordVectors):
        raise UserError(
            f"neighbors needs word vectors, not {loaded.description}, unless it is given a use of "
            "the word: add --context SENTENCE --corpus FILE."
        )
    model = require(loaded, WordVectors, "neighbors")

    queries = [args.words] if args.minus or args.sum else [[word] for word in args.words]
    answers, groups = {}, {}
    for positive in queries:
        title = printable(" - ".join([" + ".join(positive), *args.minus]))
        for word in [*positive, *args.minus]:
            if word not in model and not model[word].any():
                raise UserError(f"Training met neither {word!r} nor any of its n-grams.")
        answers[title] = model.most_similar(positive, args.minus, args.topn)
        groups[title] = [word for word, _ in answers[title]]
    asked = list(dict.fromkeys(args.words + args.minus))
    for word in asked:
        if word not in model:
            notice(f"{word!r} is not in the vocabulary. Its vector is made from its n-grams.")

    for number, (title, neighbours) in enumerate(answers.items()):
        if len(answers) > 1:
            print(f"\n{title}:" if number else f"{title}:")
        print_table(neighbours)
    if args.plot:
        draw_word_map(model, asked, groups, args.plot)
        notice(f"Wrote {args.plot}")
