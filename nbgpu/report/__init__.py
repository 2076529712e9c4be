"""Values as text, HTML, SVG, plots and the live panel."""
