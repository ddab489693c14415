"""Write the tutorial's four CSV files. A language model wrote the phrases and chose their labels."""

import csv
import random
from pathlib import Path

LEAVING = """
Our contract ends in {month} and we will not be signing another.
How do I export all of our {things} before the account closes?
We have started a trial with another supplier.
If {feature} breaks once more, we are done.
What is the notice period on our plan?
Please make sure that we are not billed after {month}.
My manager has asked me to price up alternatives.
We are moving our {things} to a different system in {month}.
I can no longer justify what we pay for {feature}.
Where is the switch that turns off automatic renewal?
A competitor has offered us the same for half the price.
This is your last chance to fix {feature}.
Most of the team has gone back to spreadsheets, so I doubt that we will renew.
Please close our account at the end of {month}.
Is there a fee for ending the agreement early?
After the trouble with {feature}, we are looking elsewhere.
Head office is putting us all on another product from {month}.
How long do you keep our {things} once we have left?
I think that it is time for us to part ways.
We have decided to build our own tool instead.
"""
STAYING = """
Please cancel the meeting that we booked for {month}.
A colleague is leaving in {month}, so please remove her login.
How do I export our {things} for the auditors?
I am furious: {feature} has been down all morning.
We have just moved over from another supplier. How do we import our {things}?
Can we add five more seats from {month}?
I was charged twice in {month}.
Is there a guide to setting up {feature}?
We would like to renew for two years this time.
I deleted some {things} by mistake. Can you bring them back?
How do I turn off the emails from {feature}?
Our office closes for a week in {month}. Can we set an away message?
The new version of {feature} is much slower than the old one.
Please send the invoice for {month} to our new address.
We looked at your competitors and are glad that we stayed.
Could you switch us from monthly to yearly billing?
The app quits whenever I open {feature}.
Our {things} show the wrong dates since {month}.
The team loves {feature}.
One of our own clients has cancelled. How do I archive their {things}?
Does our plan include {feature}?
I am fed up with typing my password every hour.
Please stop the upload of {things} that I began by accident.
What would the next plan up cost us?
"""
SLOTS = {
    "month": ["May", "June", "July", "August", "September", "October", "November"],
    "things": ["contacts", "invoices", "projects", "timesheets", "bookings", "documents"],
    "feature": ["the calendar", "search", "the dashboard", "the mobile app", "reporting", "file sharing"],
}
OPENINGS = ["", "Hello.", "Good morning.", "Hi there.", "Following up on my call.", "I run our account."]
CLOSINGS = [
    "",
    "Thanks.",
    "Please reply by email.",
    "Call me if that is easier.",
    "Regards, the back office.",
]
ROW_COUNTS = {"january": 100, "february": 100, "march": 200, "april": 50}
LEAVING_FRACTION = 0.4


def generate_messages(count: int, rng: random.Random) -> list[tuple[str, bool]]:
    """Return `count` distinct (text, is_leaving) pairs."""
    labels_by_text: dict[str, bool] = {}
    while len(labels_by_text) < count:
        is_leaving = rng.random() < LEAVING_FRACTION
        phrase = rng.choice((LEAVING if is_leaving else STAYING).strip().splitlines())
        sentence = phrase.format(**{slot: rng.choice(words) for slot, words in SLOTS.items()})
        labels_by_text[f"{rng.choice(OPENINGS)} {sentence} {rng.choice(CLOSINGS)}".strip()] = is_leaving
    return rng.sample(list(labels_by_text.items()), count)


def main() -> None:
    numbered_messages = enumerate(generate_messages(sum(ROW_COUNTS.values()), random.Random(1)), 1)
    for month, count in ROW_COUNTS.items():
        columns = ["id", "message"] if month == "april" else ["id", "message", "label"]
        with Path(__file__).with_name(f"{month}.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(columns)
            for _ in range(count):
                number, (text, is_leaving) = next(numbered_messages)
                writer.writerow([number, text, "yes" if is_leaving else "no"][: len(columns)])


if __name__ == "__main__":
    main()
