"""The backend that works through attention tile by tile, in memory that is linear in length."""
