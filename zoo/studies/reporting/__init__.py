"""Show a comparison as tables, figures and files. Read `report.py` first.

Numbers   tables, with scaling, spending and serving
Text      finding (one sentence) and display (rounded tables) → latex, page
Figures   layout (what a study may ask for) → figures → panels, with trends and style
"""
