"""The general questions that the `drift` eval puts to a model. They were written for outlast, by a model."""

# The first few are the ones whose answers are shown, so they are short and of different kinds.
QUESTIONS = (
    "How do I boil an egg?",
    "What is the capital of Australia?",
    "Write a Python function that reverses a string.",
    "Write two lines of verse about rain.",
    "Why is the sky blue?",
    "What is 17 plus 26? Explain your steps.",
    "Translate 'good morning, my friend' into French.",
    "Suggest a name for a bakery, and say why it fits.",
    "Who wrote Pride and Prejudice, and what is it about?",
    "I cannot sleep before an exam. What might help?",
    "Explain inflation to a child of ten.",
    "Write a short email that asks a colleague to move a meeting.",
    "What is the difference between a virus and a bacterium?",
    "List three things to see in Japan.",
    "A train covers 120 km in two hours. How fast does it go?",
    "Correct this sentence: Me and him goes to school yesterday.",
    "What does a SQL JOIN do?",
    "What caused the French Revolution?",
    "Begin a story about a lighthouse keeper.",
    "Is it better to rent or to buy a home?",
    "How is a game of chess won?",
    "¿Cuáles son los planetas del sistema solar?",
    "My neighbour's dog barks all night. How do I raise it politely?",
    "Sum up in one sentence: The shop opened late, since snow had closed the road and the baker had to walk.",
)
