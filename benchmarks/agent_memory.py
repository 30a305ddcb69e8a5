"""How much sooner an agent's fifth reply of one shape comes with a cache_salt than without.

    foredraft serve --target ibm-granite/granite-4.0-350m &
    python benchmarks/agent_memory.py

Each request is a new conversation with other arguments, so only the memory knows the shape. The two sides take turns.
"""

import argparse
import statistics
import time
import uuid

from foredraft.client import Client

PEOPLE = [
    ("Ada", "Brest", 3),
    ("Bjorn", "Oslo", 12),
    ("Chiara", "Genoa", 7),
    ("Dmitri", "Riga", 21),
    ("Esme", "Cork", 9),
]
FIELDS = ("guest", "city", "nights", "room_type", "breakfast_included", "payment_method", "special_requests")
BOOKING = {
    "name": "book_hotel",
    "description": "Books a room.",
    "parameters": {
        "type": "object",
        "properties": {name: {"type": "integer" if name == "nights" else "string"} for name in FIELDS},
        "required": list(FIELDS),
    },
}
TASKS = {
    "tool call": ("Book a hotel for {} in {} for {} nights.", {"tools": [BOOKING]}),
    "SQL": ("Write only an SQL query: the bookings of {} in {} longer than {} nights, with each hotel's name.", {}),
    "code": ("Write only a Python unit test that book_hotel('{}', '{}', {}) returns a confirmed booking.", {}),
    "email": ("Write a short email that confirms a stay of {} in {} for {} nights.", {}),
}


def fifth_reply(client: Client, task: str, salt: str, temperature: float) -> tuple[str, float]:
    """Its text, and its tokens a second after the first."""
    prompt, options = TASKS[task]
    for person in PEOPLE:
        chat = [{"role": "user", "content": prompt.format(*person)}]
        stream = client.stream(chat, cache_salt=salt, temperature=temperature, seed=1, max_tokens=96, **options)
        pieces = [(piece, time.perf_counter()) for piece in stream]
    tokens = sum(len(piece.token_ids) for piece, _ in pieces[1:])
    return "".join(piece.text for piece, _ in pieces), tokens / (pieces[-1][1] - pieces[0][1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--server", default="127.0.0.1:9000")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    with Client(arguments.server) as client:
        speedups = []
        for task in TASKS:
            ratios = []
            for _ in range(arguments.repeats):
                (text, plain), (same, salted) = (
                    fifth_reply(client, task, salt, arguments.temperature) for salt in ("", uuid.uuid4().hex)
                )
                assert text == same, "the memory changed the text"
                ratios.append(salted / plain)
            speedups.append(statistics.geometric_mean(ratios))
            print(f"{task:10} {plain:6.1f} tokens/s without, {salted:6.1f} with; {speedups[-1]:.2f}x", flush=True)
        print(f"geometric mean {statistics.geometric_mean(speedups):.2f}x")


if __name__ == "__main__":
    main()
