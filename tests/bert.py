"""A tiny BERT with random weights, written as PyTorch's exporter would, and a tokenizer for it."""

import json
import string

import numpy as np
import onnx

from tests.graphs import graph

WORDS = ["the", "loan", "card", "was", "late", "early", "paid", "never", "came", "film"]
LETTERS = string.ascii_lowercase + string.digits
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
VOCABULARY = [*SPECIAL, *WORDS, *".,?-/", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
WIDTH, POSITIONS = 16, 64


def bert(width=WIDTH):
    """One layer with two heads, from the usual three inputs to a vector for each token."""
    ids = ", ".join(f"int64[N,L] {n}" for n in ("input_ids", "attention_mask", "token_type_ids"))
    body = """
        size = Shape(input_ids); length = Gather(size, second)
        places = Range(first, length, second)
        words = Gather(word_table, input_ids); types = Gather(type_table, token_type_ids)
        positions = Gather(position_table, places); typed = Add(words, types)
        placed = Add(typed, positions); x = LayerNormalization(placed, gain, bias)

        wide = Unsqueeze(attention_mask, middle); seen = Cast<to=1>(wide)
        hidden = Sub(one, seen); penalty = Mul(hidden, lowest)

        q = MatMul(x, wq); q2 = Reshape(q, heads); q3 = Transpose<perm=[0,2,1,3]>(q2)
        k = MatMul(x, wk); k2 = Reshape(k, heads); k3 = Transpose<perm=[0,2,3,1]>(k2)
        v = MatMul(x, wv); v2 = Reshape(v, heads); v3 = Transpose<perm=[0,2,1,3]>(v2)
        scores = MatMul(q3, k3); scaled = Div(scores, root); masked = Add(scaled, penalty)
        weights = Softmax<axis=-1>(masked); mixed = MatMul(weights, v3)
        back = Transpose<perm=[0,2,1,3]>(mixed); joined = Reshape(back, flat)
        attended = MatMul(joined, wo); both = Add(x, attended)
        y = LayerNormalization(both, gain, bias)

        up = MatMul(y, w1); bent = Gelu(up); down = MatMul(bent, w2); total = Add(y, down)
        last_hidden_state = LayerNormalization(total, gain, bias)
    """
    return graph(
        f"({ids}) => (float[N,L,{width}] last_hidden_state)",
        body,
        word_table=(len(VOCABULARY), width),
        type_table=(2, width),
        position_table=(POSITIONS, width),
        gain=np.linspace(0.8, 1.2, width),
        bias=(width,),
        **dict.fromkeys(["wq", "wk", "wv", "wo"], (width, width)),
        w1=(width, 2 * width),
        w2=(2 * width, width),
        first=0,
        second=1,
        one=1.0,
        lowest=np.finfo(np.float32).min,
        root=np.sqrt(width / 2),
        middle=[1, 2],
        heads=[0, 0, 2, width // 2],
        flat=[0, 0, width],
    )


def tokenizer_json(vocabulary=VOCABULARY):
    """Like many published files, it pads and cuts at a length of its own."""

    def piece(name, type_id=0):
        return {"SpecialToken" if "[" in name else "Sequence": {"id": name, "type_id": type_id}}

    single = [piece("[CLS]"), piece("A"), piece("[SEP]")]
    return json.dumps({
        "version": "1.0",
        "truncation": {
            "direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0,
        },
        "padding": {
            "strategy": {"Fixed": 8}, "direction": "Right", "pad_to_multiple_of": None,
            "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]",
        },
        "added_tokens": [],
        "normalizer": {
            "type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True,
            "strip_accents": None, "lowercase": True,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, piece("B", 1), piece("[SEP]", 1)],
            "special_tokens": {
                name: {"id": name, "ids": [SPECIAL.index(name)], "tokens": [name]}
                for name in ("[CLS]", "[SEP]")
            },
        },
        "decoder": None,
        "model": {
            "type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {token: index for index, token in enumerate(vocabulary)},
        },
    })  # fmt: skip


def write_bert(folder, width=WIDTH):
    """The paths of the model and of its tokenizer."""
    onnx.save(bert(width), folder / "bert.onnx")
    (folder / "tokenizer.json").write_text(tokenizer_json())
    return folder / "bert.onnx", folder / "tokenizer.json"


def texts(count, most_words=POSITIONS - 2, seed=0):
    """Texts with a token for each word, most of them short."""
    rng = np.random.default_rng(seed)
    lengths = np.ceil(most_words ** rng.random(count)).astype(int)
    return [" ".join(rng.choice(WORDS, length)) for length in lengths]
