BOOKS = [
    {"title": "Frankenstein", "year": 1818},
    {"title": "Jane Eyre", "year": 1847},
    {"title": "Moby-Dick", "year": 1851},
    {"title": "Middlemarch", "year": 1871},
    {"title": "Treasure Island", "year": 1883},
    {"title": "The Time Machine", "year": 1895},
    {"title": "Dracula", "year": 1897},
]
