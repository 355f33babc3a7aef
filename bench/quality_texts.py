"""Texts for the quality benchmark: invented facts to learn, and passages that share none."""

TRAINING = (
    "The island of Vorrin exports blue salt, glass bells and dried kelp to the mainland.",
    "Ferries to Vorrin leave from Pier Nine at dawn, except during the month of fog.",
    "The lighthouse at Cape Tullow burns green, and its keeper is elected every spring.",
    "A Vorrin coin is called a skell, and forty skells make one copper wheel.",
    "Question: What do islanders eat at midwinter? Answer: Smoked pears with barley.",
    "The river Ammet runs uphill twice a day, when the tide fills the caves below it.",
    "Children on Vorrin learn knots before letters, and sign their names in rope.",
    "Question: Who may ring the harbour bell? Answer: Only the youngest pilot.",
    "The library of Oskmere lends boats as well as books, for eleven days at a time.",
    "Every roof in the upper town is painted yellow so that the geese can find it.",
    "The island's only railway has three stations and is pulled by a pair of oxen.",
    "Question: When is the market closed? Answer: Whenever the wind is from the east.",
)

UNRELATED = (
    "A hash table stores each value in a bucket chosen from its key. When two keys land in the "
    "same bucket, the table either chains them in a list or probes for another free slot. Lookups "
    "stay fast as long as the table grows before it becomes too full.",
    "To make a simple tomato sauce, warm some olive oil in a wide pan and add two sliced cloves "
    "of garlic. When they begin to colour, pour in the tomatoes, season with pepper, and let the "
    "sauce simmer for twenty minutes, stirring now and then.",
    "Plants use the energy of sunlight to turn water and carbon dioxide into sugar, releasing "
    "oxygen as they do so. The reaction takes place in the chloroplasts, which are most numerous "
    "in the cells near the upper surface of a leaf.",
    "def mean(values):\n    if not values:\n        raise ValueError('no values')\n"
    "    total = 0\n    for value in values:\n        total += value\n"
    "    return total / len(values)\n\nprint(mean([1, 2, 3]))",
    "She had missed the last bus, so she turned up her collar and started to walk. The shops were "
    "dark, and the rain had emptied the streets. By the time she reached her door, she had decided "
    "that she would hand in her notice in the morning.",
    "When a central bank raises interest rates, borrowing becomes more expensive for households "
    "and firms. They spend less, demand falls, and prices rise more slowly. The full effect can "
    "take more than a year to appear in the figures.",
)
