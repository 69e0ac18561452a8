"""The charts and page layout that the app and every report share."""
