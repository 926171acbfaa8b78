package org.everlite.demo;

import android.content.ContentResolver;
import android.database.Cursor;
import android.net.Uri;
import android.provider.DocumentsContract;
import android.provider.DocumentsContract.Document;
import java.io.FileNotFoundException;
import java.io.IOException;
import java.io.InputStream;
import org.everlite.core.Bundle;

/** A folder from the system's file picker. */
final class PickedFolder implements Bundle.Source {
  private final ContentResolver resolver;
  private final Uri tree;

  PickedFolder(ContentResolver resolver, Uri tree) {
    this.resolver = resolver;
    this.tree = tree;
  }

  @Override
  public InputStream open(String name) throws IOException {
    Uri children = DocumentsContract.buildChildDocumentsUriUsingTree(tree, DocumentsContract.getTreeDocumentId(tree));
    String[] columns = {Document.COLUMN_DISPLAY_NAME, Document.COLUMN_DOCUMENT_ID};
    try (Cursor rows = resolver.query(children, columns, null, null, null)) {
      while (rows != null && rows.moveToNext()) {
        if (!name.equals(rows.getString(0))) continue;
        InputStream file = resolver.openInputStream(DocumentsContract.buildDocumentUriUsingTree(tree, rows.getString(1)));
        if (file != null) return file;
      }
    }
    throw new FileNotFoundException("the folder has no " + name);
  }
}
