"""Rules with arbitrary meanings, which the base model cannot predict but a head trained on a few labels can."""

from adjudge import Fixture, choose_from, means, scale

PRODUCTS_BY_CATEGORY = {
    "fruit": ["apples", "pears", "bananas", "plums", "peaches", "cherries", "oranges"],
    "tools": ["hammers", "wrenches", "screwdrivers", "drills", "pliers", "chisels", "saws"],
    "clothes": ["shirts", "trousers", "jackets", "dresses", "sweaters", "skirts", "coats"],
}
SENTENCE_TEMPLATES = ["Please send me ten {}.", "Do you have any {} in stock?", "The {} arrived yesterday."]
DESK_BY_CATEGORY = dict(zip(PRODUCTS_BY_CATEGORY, ["north", "south", "west"], strict=True))

is_flagged = means("This is a case for Unit 7.")
desk = choose_from(list(DESK_BY_CATEGORY.values()), by="Which desk takes this?")
tier = scale("Which tier is this?", ["Tier A", "Tier B", "Tier C"])


def create_rows(product_slice=slice(None, -1)):
    """Return (text, category) pairs. By default the last product of each category is held out."""
    return [
        (template.format(product), category)
        for category in PRODUCTS_BY_CATEGORY
        for product in PRODUCTS_BY_CATEGORY[category][product_slice]
        for template in SENTENCE_TEMPLATES
    ]


def create_holdout_rows():
    return create_rows(slice(-1, None))


def get_labels(category):
    return {
        "flagged": category == "fruit",
        "desk": DESK_BY_CATEGORY[category],
        "tier": list(PRODUCTS_BY_CATEGORY).index(category),
    }


def create_fixtures(key, labelled_rows=None):
    return [Fixture(text, get_labels(category)[key]) for text, category in labelled_rows or create_rows()]
