"""Everything that keeld keeps, and the only package that speaks SQL or asyncio."""
