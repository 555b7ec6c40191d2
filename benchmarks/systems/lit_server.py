"""LitServe: batches of 16 with a 100 ms timeout, and a one-thread worker for each core."""

import sys

import litserve

from worker.engines.hardware import usable_cores


class Api(litserve.LitAPI):
    def __init__(self, model: str) -> None:
        super().__init__(max_batch_size=16, batch_timeout=0.1)
        self.name = model

    def setup(self, device: str) -> None:
        from benchmarks.systems.labeller import load_labeller

        self.label = load_labeller(self.name)

    def decode_request(self, request: dict[str, str]) -> str:
        return request["text"]

    def predict(self, texts: list[str]) -> list[str]:
        return [self.label(text) for text in texts]

    def encode_response(self, label: str) -> dict[str, str]:
        return {"label": label}


if __name__ == "__main__":
    server = litserve.LitServer(
        Api(sys.argv[1]), accelerator="cpu", workers_per_device=usable_cores(), timeout=False
    )
    server.run("127.0.0.1", int(sys.argv[2]), 1, "warning", generate_client_file=False)
