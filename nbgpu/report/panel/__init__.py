"""The live panel, from stock ipywidgets. Only `live`, `tabs` and `widgets` import those."""
