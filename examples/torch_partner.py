"""A partner in PyTorch, written to docs/protocol.md. It imports neither TensorFlow nor tf_labelguard.

    pip install torch numpy grpcio grpcio-tools pynacl
    python torch_partner.py impressions.csv --connect advertiser.example:7000 --proto party.proto \
        --cert passive.pem --key passive.key --ca ca.pem

It holds its rows in memory, and takes each column but the ID as a category. Its cut has the width of the
reference model's. Run it again to resume.
"""

import argparse
import csv
import hashlib
import hmac
import io
import os
import re
import secrets
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import torch
from nacl import bindings

RETRIED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
SLOTS = 2**14  # Of the hashed categories.


def id_number(text: str) -> int:
    plain = re.sub(rb"\A(-?[0-9]+)\.0+\Z", rb"\1", text.encode().strip())
    return int.from_bytes(hashlib.blake2b(plain, digest_size=8).digest(), "little")


def digest(numbers: np.ndarray) -> bytes:
    return hashlib.sha256(numbers.tobytes()).digest()


def shuffled(count: int, seed: bytes, purpose: str) -> np.ndarray:
    keys = hashlib.shake_128(seed + purpose.encode()).digest(8 * count)
    return np.argsort(np.frombuffer(keys, "<u8"), kind="stable")


class Schedule:
    """Each batch is an array of positions among the examples."""

    def __init__(self, examples: np.ndarray, plan: Any) -> None:
        self.plan, count = plan, 1
        while count < 256 and len(examples) > count * max(131_072, 8 * plan.batch_size):
            count *= 2
        block = (examples >> np.uint64(56)).astype(int) * count // 256
        is_test = examples % np.uint64(5) == 0
        is_validation = (examples % np.uint64(10) == 1) & plan.validates
        self.training, self.validation, self.test = (
            [np.flatnonzero(chosen & (block == index)) for index in range(count)]
            for chosen in (~is_test & ~is_validation, is_validation, is_test)
        )

    def split(self, rows: np.ndarray) -> list[np.ndarray]:
        return np.array_split(rows, -(-len(rows) // self.plan.batch_size)) if len(rows) else []

    def held_out(self, blocks: list[np.ndarray]) -> Iterator[tuple[bool, np.ndarray]]:
        before = 0
        for rows in blocks:
            if before < 1_000_000:
                yield from ((False, batch) for batch in self.split(rows))
            before += len(rows)

    def __iter__(self) -> Iterator[tuple[bool, np.ndarray]]:
        """Whether each step trains, and its rows. It follows `plan.epochs` if that is lowered."""
        seed, epoch = self.plan.order_seed, 0
        while epoch < self.plan.epochs:
            for block in shuffled(len(self.training), seed, f"blocks {epoch}"):
                rows = self.training[block]
                for batch in self.split(rows[shuffled(len(rows), seed, f"epoch {epoch} block {block}")]):
                    yield True, batch
            yield from self.held_out(self.validation)
            epoch += 1
        yield from self.held_out(self.test)


def point(number: np.uint64) -> bytes:
    uniform = hashlib.blake2b(number.tobytes(), digest_size=32, person=b"labelguard id 1").digest()
    return bindings.crypto_sign_ed25519_pk_to_curve25519(bindings.crypto_core_ed25519_from_uniform(uniform))


def tag(product: bytes) -> bytes:
    return hashlib.blake2b(product, digest_size=16, person=b"labelguard tag 1").digest()


def pieces(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data), size)]


def write(path: Path, data: bytes) -> None:
    """Whole or not at all, and on the disk before this returns."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with (draft := path.with_suffix(".tmp")).open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    os.fsync(folder := os.open(path.parent, os.O_RDONLY))
    os.close(folder)


def save(path: Path, state: dict[str, Any]) -> None:
    torch.save(state, buffer := io.BytesIO())
    write(path, buffer.getvalue())


class Tower(torch.nn.Module):
    """The last column of the cut is a wide logit."""

    def __init__(self, columns: int, width: int) -> None:
        super().__init__()
        self.vectors, self.wide = torch.nn.Embedding(SLOTS, 8), torch.nn.Embedding(SLOTS, 1)
        self.deep = torch.nn.Linear(8 * columns, width - 1)
        torch.nn.init.normal_(self.vectors.weight, std=0.05)
        torch.nn.init.zeros_(self.wide.weight)

    def forward(self, slots: torch.Tensor) -> torch.Tensor:
        deep = torch.relu(self.deep(self.vectors(slots).flatten(1)))
        return torch.cat([deep, 30 * self.wide(slots).sum(1)], 1)


class Partner:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.out = options, Path(options.out)
        sys.path.append(str(options.proto.parent))
        self.messages = grpc.protos(options.proto.name)
        with open(options.file, newline="", encoding="utf-8-sig") as file:
            by_number = {id_number(row.pop(options.id)): row for row in csv.DictReader(file)}
        self.numbers = np.array(sorted(by_number), "<u8")
        self.rows = [by_number[number] for number in self.numbers.tolist()]
        self.data = hashlib.sha256(repr((digest(self.numbers), self.rows)).encode()).hexdigest()
        if not (self.out / "key").exists():
            write(self.out / "key", secrets.token_bytes(32))
        self.key = (self.out / "key").read_bytes()
        self.channel = self.open_channel()

    def keyed(self, *parts: str) -> bytes:
        return hmac.digest(self.key, repr(parts).encode(), "sha256")

    def open_channel(self) -> grpc.Channel:
        options = self.options
        pems = (Path(path).read_bytes() for path in (options.ca, options.key, options.cert))
        settings = [("grpc.max_receive_message_length", 2**30), ("grpc.use_local_subchannel_pool", 1)]
        return grpc.secure_channel(options.connect, grpc.ssl_channel_credentials(*pems), settings)

    def call(self, method: str, request: Any, reply_type: Any) -> Any:
        """Repeats the same bytes until there is a reply or a refusal."""
        request.partner = self.keyed("name").hex()
        body, deadline = request.SerializeToString(), time.monotonic() + self.options.timeout
        while time.monotonic() < deadline:
            try:
                send = self.channel.unary_unary(f"/labelguard.party.Split/{method}")
                return reply_type.FromString(send(body, timeout=60))
            except grpc.RpcError as error:
                if error.code() not in RETRIED:
                    raise
            time.sleep(0.2)
            self.channel.close()
            self.channel = self.open_channel()
        sys.exit("No answer from the active party. Run the same command to resume.")

    def chunk(self, method: str, **fields: Any) -> Any:
        return self.call(method, self.messages.Chunk(**fields), self.messages.ChunkReply)

    def hello(self, **fields: Any) -> Any:
        options = self.options
        greeting = self.messages.Greeting(
            protocol=3,
            rows=len(self.numbers),
            match=options.match,
            cut=[self.messages.CutTensor(name=options.cut, shape=[options.width], dtype="float32")],
            warm_start=options.warm_start,
            groups=options.groups,
            **{"ids_digest": digest(self.numbers) if options.match == "exact" else b"", **fields},
        )
        plan = self.call("Hello", greeting, self.messages.Plan)
        if not re.fullmatch("([0-9a-f]{16}){1,2}", plan.run + plan.parent):
            sys.exit("The plan names no run.")
        return plan

    def intersect(self, plan: Any) -> np.ndarray:
        secret = self.keyed(plan.run, self.data)  # The same after a restart, and so are the offers.
        ours = self.numbers[shuffled(len(self.numbers), secret, "order")]
        own_tags, their_tags, answer = [], set(), b""
        for index in range(max(-(-len(ours) // 4096), -(-plan.rows // 4096) + 1)):
            offer = b"".join(
                bindings.crypto_scalarmult(secret, point(each)) for each in ours[4096 * index :][:4096]
            )
            reply = self.chunk(
                "Match", run=plan.run, index=index, offer=offer, answer_index=max(index - 1, 0), answer=answer
            )
            own_tags += pieces(reply.answer, 16)
            answer = b"".join(
                tag(bindings.crypto_scalarmult(secret, each)) for each in pieces(reply.offer, 32)
            )
            their_tags.update(pieces(answer, 16))
        return np.sort(ours[[each in their_tags for each in own_tags]])

    def matches_file(self, run: str) -> Path:
        return self.out / run / f"matches-{self.data}"

    def join(self) -> tuple[Any, np.ndarray]:
        """The plan, and each example's position among our rows."""
        plan = self.hello()
        is_new = self.options.match == "exact" and not plan.next_step and not plan.finished
        if is_new:
            write(self.matches_file(plan.run), self.numbers.tobytes())
        elif not plan.matching and not self.matches_file(plan.run).exists():
            plan = self.hello(declined_run=plan.run)
        if plan.matching:
            matches = self.intersect(plan) if self.options.match == "intersect" else self.numbers
            if self.options.match == "partner":
                for index, offer in enumerate(pieces(matches.tobytes(), 8 * 32_768)):
                    self.chunk("Match", run=plan.run, index=index, offer=offer)
            write(self.matches_file(plan.run), matches.tobytes())
            plan = self.hello(matched_run=plan.run, ids_digest=digest(matches))
        matches = np.fromfile(self.matches_file(plan.run), "<u8")
        if plan.dropped:
            matches = matches[
                np.unpackbits(np.frombuffer(plan.dropped, "u1"), bitorder="little")[: len(matches)] == 0
            ]
        positions = np.searchsorted(self.numbers, matches)
        if plan.wants_groups:
            self.send_groups(plan, positions)
        return plan, positions

    def send_groups(self, plan: Any, positions: np.ndarray) -> None:
        names = self.options.groups
        tokens = b"".join(
            bytes(8)
            if int(self.numbers[position]) % 5 == 0
            else self.keyed(name, self.rows[position][name])[:8]
            for position in positions
            for name in names
        )
        for index, offer in enumerate(pieces(tokens, 32_768 // len(names) * 8 * len(names))):
            self.chunk("Group", run=plan.run, index=index, offer=offer)

    def train(self, plan: Any, positions: np.ndarray) -> Tower:
        slots = torch.tensor(
            [
                [id_number(f"{name}={value}") % SLOTS for name, value in self.rows[each].items()]
                for each in positions
            ]
        )
        torch.manual_seed(0)
        tower = Tower(slots.shape[1], self.options.width)
        optimizer, first = torch.optim.Adam(tower.parameters(), 1e-3), 0
        checkpoint = self.out / plan.run / "checkpoint.pt"
        is_resumed = checkpoint.exists() or plan.next_step > 0
        if is_resumed or plan.parent:
            state = torch.load(checkpoint if is_resumed else self.out / plan.parent / checkpoint.name)
            tower.load_state_dict(state["tower"])
            optimizer.load_state_dict(state["optimizer"])
            first = state["step"] if is_resumed else 0

        def save_checkpoint(step: int) -> None:
            save(checkpoint, {"step": step, "tower": tower.state_dict(), "optimizer": optimizer.state_dict()})

        if plan.finished:
            return tower
        for step, (trains, batch) in enumerate(Schedule(self.numbers[positions], plan)):
            if step < first:
                continue
            if step % plan.checkpoint_every == 0:
                save_checkpoint(step)
            cut, request = tower(slots[batch]), self.messages.StepRequest(run=plan.run, step=step)
            if step >= plan.next_step:  # An earlier step has its reply on record.
                values = cut.detach().numpy().astype("<f4").tobytes()
                request.embedding.CopyFrom(
                    self.messages.Embedding(rows=len(cut), width=cut.shape[1], values=values)
                )
            reply = self.call("Step", request, self.messages.Gradient)
            plan.epochs = reply.epochs or plan.epochs
            if trains:
                optimizer.zero_grad()
                cut.backward(torch.tensor(np.frombuffer(reply.values, "<f4").reshape(cut.shape)))
                optimizer.step()
            print(f"Step {step} is done.", flush=True)
        save_checkpoint(step + 1)
        return tower

    def run(self) -> None:
        while True:
            try:
                plan, positions = self.join()
                break
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.ABORTED:  # The active party restarted.
                    raise
        tower = self.train(plan, positions)
        if not all(weights.isfinite().all() for weights in tower.parameters()):
            sys.exit("The weights are not finite, so no side publishes the run.")
        staged = self.out / plan.run / "model.pt"
        save(staged, {"run": plan.run, "output": plan.outputs[0], "tower": tower.state_dict()})
        self.call("Finish", self.messages.FinishRequest(run=plan.run), self.messages.Receipt)
        published = staged.replace(self.out / f"model-{plan.sequence}.pt")
        self.call("Finish", self.messages.FinishRequest(run=plan.run, published=True), self.messages.Receipt)
        print(f"This half of the model is in {published}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", help="a CSV file with one row for each ID")
    for flag in ("--connect", "--cert", "--key", "--ca"):
        parser.add_argument(flag, required=True)
    parser.add_argument(
        "--proto", type=Path, default=Path(__file__).parents[1] / "tf_labelguard/parties/wire/party.proto"
    )
    parser.add_argument("--id", default="id")
    parser.add_argument("--match", choices=("exact", "intersect", "partner"), default="exact")
    parser.add_argument("--groups", nargs="*", default=[])
    parser.add_argument("--warm-start", action="store_true")
    parser.add_argument("--cut", default="", help="the tensor's name, for one of several partners")
    parser.add_argument("--width", type=int, default=129)
    parser.add_argument("--out", default="torch-partner")
    parser.add_argument("--timeout", type=float, default=300)
    try:
        Partner(parser.parse_args()).run()
    except grpc.RpcError as error:
        sys.exit(f"The active party refused: {error.details()!a}")


if __name__ == "__main__":
    main()
