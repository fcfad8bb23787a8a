"""The prompts of `quote`, whose answers repeat most of them, and of `write`, whose do not."""

_PASSAGE = (
    "The ferry leaves the north pier at seven each morning and reaches the island an hour later. "
    "Most passengers are teachers, nurses and builders who work there during the week. In winter "
    "the crossing is often rough, so the captain takes a longer route behind the sandbank. "
    "Bicycles travel free, but cars must be booked a day ahead. The last boat returns at six, "
    "and anyone who misses it can sleep at the hostel beside the lighthouse."
)
_MISSPELT = (
    "A bookbinder begins by folding the printed sheets and pressing them overnight. The next day "
    "she sews them together with linen thread and glues a strip of cloth along the spine. While "
    "the glue dries, she cuts two boards for the cover and wraps them in lether. The title is "
    "stamped last, because a mistake at that stage would spoil a whole week of work."
)
_CODE = """\
def summarize_orders(orders, tax_rate):
    t = 0
    skipped = []
    for order in orders:
        if order["status"] == "cancelled":
            skipped.append(order["id"])
            continue
        t += order["price"] * order["quantity"]
    tax = round(t * tax_rate, 2)
    return {"net": t, "tax": tax, "skipped": skipped}
"""

TASKS = {
    "quote": {
        "repeat": f"Repeat this passage word for word.\n\n{_PASSAGE}",
        "typo": f"Fix the spelling mistake in this text, and give the whole text.\n\n{_MISSPELT}",
        "rename": f"Rename the variable t to total in this code.\n\n```python\n{_CODE}```",
    },
    "write": {
        "story": "Write a short story about a girl who finds a map in an old coat.",
        "explain": "Explain why the sea has tides.",
        "advise": "What should I think about before I adopt a dog?",
    },
}
