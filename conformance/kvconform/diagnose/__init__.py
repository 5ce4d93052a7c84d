"""Why a case has failed: its shortest scenario, who is at fault, and what would pass."""
