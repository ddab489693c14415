"""A support desk's rules, for `adjudge run --rules` or for a program to import. A ticket is a dict."""

from adjudge import choose_from, means, scale

Ticket = dict[str, str]

TEAMS = {
    "billing": "Charges, invoices, payments and refunds.",
    "accounts": "Signing in, passwords, users and permissions.",
    "bugs": "Something in the product is broken, slow or wrong.",
    "sales": "Quotes, discounts, demos and contracts.",
}


def seen_as(ticket: Ticket) -> dict[str, str]:
    """Return the model input, which excludes the labels, the status and the plan."""
    return {"subject": ticket["subject"], "body": ticket["body"]}


def is_open(ticket: Ticket) -> bool:
    return ticket["status"] == "open"


stuck = (
    means("The customer cannot use the product.")
    .including("They cannot sign in.")
    .excluding("They have a workaround.")
    .named("stuck")
)

rules = {
    "needs_attention": is_open & (stuck | "The customer threatens to leave."),
    "refund": means("The customer asks for a refund."),
    "team": choose_from(TEAMS, by="Which team should handle this?", or_none="No team fits."),
    "urgency": scale("How urgent is this?", ["It can wait.", "It is needed this week.", "It is needed today."]),
}
