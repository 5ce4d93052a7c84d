"""The one loop, and the helpers with which cases read as stories."""
