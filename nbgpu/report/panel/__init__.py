"""The live panel, from stock ipywidgets. Only `widgets` and `tabs` import those."""
