"""The record schema: column roles, time formats and the step rule. It needs numpy only."""
