-- Returns the Unix time in ms by Redis's clock.
--
-- KEYS[1]  the clock's scratch key
--include clock

return clock(KEYS[1])
