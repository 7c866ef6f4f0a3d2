import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))  # For public_interface.py and stored_files.py.
