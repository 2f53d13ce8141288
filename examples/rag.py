"""A whole round of retrieval-augmented generation with LangChain, on one server.

Serve: reprise serve HuggingFaceTB/SmolLM2-360M-Instruct --served-model-name chat \\
           --pooling-models embed=sentence-transformers/all-MiniLM-L6-v2 \\
                            rerank=cross-encoder/ms-marco-MiniLM-L6-v2
Run:   pip install langchain-openai && python examples/rag.py [URL]
"""

import argparse

import requests
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

PASSAGES = [
    "The ferry to Gull Island leaves Port Ansel at 9:30 in the morning.",
    "A ferry ticket costs 14 euros, and children under six travel free.",
    "The lighthouse was built in 1871 by the engineer Marta Lindqvist.",
    "The lighthouse's tower has 112 steps, and a view of seven other islands.",
    "Puffins nest on the north cliffs from April to August.",
    "The only cafe is in the old boathouse, and is known for its rhubarb cake.",
]
QUESTION = "Who built the lighthouse?"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
server = {"base_url": f"{parser.parse_args().url}/v1", "api_key": "none"}

# Left to itself, LangChain would send the token ids of OpenAI's models, and not the text.
embeddings = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **server)
store = InMemoryVectorStore.from_texts(PASSAGES, embeddings)
found = [document.page_content for document in store.similarity_search(QUESTION, k=4)]

asked = {"model": "rerank", "query": QUESTION, "documents": found, "top_n": 2}
ranked = requests.post(f"{server['base_url']}/rerank", json=asked, timeout=60).json()["results"]
context = "\n".join(result["document"]["text"] for result in ranked)

chat = ChatOpenAI(model="chat", temperature=0, max_tokens=40, **server)
answer = chat.invoke(f"{context}\n\nAnswer from the text above, in one sentence. {QUESTION}")
print(f"{context}\n> {QUESTION}\n{answer.content}")
