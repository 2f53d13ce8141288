QUERY = "How many people live in Berlin?"
PASSAGES = [
    "Berlin has about 3.7 million inhabitants, more than any other city of the European Union.",
    "The river Spree flows through the city from east to west.",
    "Ein kurzer Satz auf Deutsch, mit Ümläuten. 你好，世界！ 🙂",  # noqa: RUF001
    "  Spaces\tand\nbreaks around it.  ",
    "",
    "A prefix cache keeps what a model has computed, so that it need not compute it again. " * 9,
]
LONG = " ".join(f"Sentence number {n} says something else." for n in range(200))
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
