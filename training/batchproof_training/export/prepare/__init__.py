"""From an exporter's file to a plain, frozen graph whose rows are independent."""
