from tests.support.samples import load, samples

AccountAdapter = load(samples("docs/logins.md", "allauth")["myapp/adapters.py"]).AccountAdapter
