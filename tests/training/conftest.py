import json
from pathlib import Path

import pytest

from worker.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples" / "builtin"


@pytest.fixture(scope="session")
def examples():
    """The built-in model's example files, by name."""
    return {
        path.stem: [json.loads(line) for line in path.read_bytes().splitlines()]
        for path in EXAMPLES.glob("*.jsonl")
    }


@pytest.fixture(scope="session")
def short_tickets(examples):
    """Forty short tickets in each of three classes."""
    short = [row for row in examples["train"] if len(row["text"]) < 45]
    classes = ("account", "billing", "shipping")
    return [row for name in classes for row in [r for r in short if r["label"] == name][:40]]


@pytest.fixture(scope="session")
def write_rows(tmp_path_factory):
    def write(rows):
        path = tmp_path_factory.mktemp("rows") / "tickets.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


@pytest.fixture
def cli(capsys):
    """Run a command in this process. Gives its status, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        status = main([*map(str, arguments), "--threads", "1"])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def evaluate(cli):
    def run(*arguments):
        status, out, err = cli("eval", *arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture(scope="session")
def make_checkpoint(tmp_path_factory, examples):
    """A tiny checkpoint with random weights, whose vocabulary is the examples' words."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

    backend = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    trainer = trainers.WordLevelTrainer(special_tokens=["[CLS]", "[PAD]", "[SEP]", "[UNK]"])
    backend.train_from_iterator([row["text"] for row in examples["train"]], trainer)
    backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)

    def make(model_type="bert", bias=None, **options):
        sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        sizes |= {"hidden_dim" if model_type == "distilbert" else "intermediate_size": 128}
        sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": 66, "pad_token_id": 1}
        config = transformers.AutoConfig.for_model(model_type, **sizes, **options)
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_config(config)
        if bias:  # every ticket gets these logits
            model.classifier.weight.data.zero_()
            model.classifier.bias.data = torch.tensor(bias)
        folder = tmp_path_factory.mktemp(model_type)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="module")
def encoder(make_checkpoint):
    return make_checkpoint()
