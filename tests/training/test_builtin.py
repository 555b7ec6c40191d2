from pathlib import Path

from worker.models.folder import BUILTIN_FOLDER, read_folder
from worker.training.examples import loose
from worker.training.recipe import DEFAULT_ENCODER

HELD_OUT = Path(__file__).parents[2] / "examples" / "builtin" / "heldout.jsonl"
CATEGORIES = {
    *("billing", "technical", "account", "shipping", "returns", "product_info"),
    *("complaint", "compliment", "escalation", "other"),
}


def test_the_shipped_folder_is_small_pinned_and_fitted_to_the_shipped_examples(examples):
    manifest = read_folder(BUILTIN_FOLDER).manifest
    assert (manifest.name, manifest.encoder) == ("support-tickets", DEFAULT_ENCODER)
    assert set(manifest.labels) == CATEGORIES
    assert manifest.notes["tickets"] == len(examples["train"]), "run `make model`"
    assert sum(file.stat().st_size for file in BUILTIN_FOLDER.iterdir()) < 5_000_000


def test_no_held_out_ticket_is_among_the_examples(examples):
    fitted, held_out = ({loose(r["text"]) for r in examples[name]} for name in ("train", "heldout"))
    assert held_out
    assert not fitted & held_out


def test_it_labels_long_sarcastic_and_off_topic_tickets(evaluate):
    assert evaluate(HELD_OUT)["accuracy"] >= 0.9


def test_it_labels_what_people_wrote(evaluate, shared):
    assert evaluate(shared / "data" / "categories.jsonl")["accuracy"] >= 0.92
