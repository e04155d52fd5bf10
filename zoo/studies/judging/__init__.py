"""Sort runs into fair rankings, and give each arm a verdict. Read `comparison.py` first.

Reading      results, exams
Ranking      comparison, with fairness → ranking → caveats, by_condition and further
Statistics   differences → noise, clusters and statistics. They know numbers, and no runs
"""
