UPDATE semel_receipts SET result = %(result)s WHERE id = %(id)s
